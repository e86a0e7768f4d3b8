// The input is a path, perhaps headers, an empty line and a body. A server without sockets must
// give it a whole answer in JSON, and never a 5xx. The admin routes are off.
#include <condition_variable>
#include <deque>
#include <nlohmann/json.hpp>
#include <sstream>

#include "checkpoint/model_file.h"
#include "fuzz/targets.h"
#include "server/all_routes.h"
#include "server/router.h"

namespace warploom::fuzz {
namespace {

// A client that has not had its answer after so many of the server's tasks leaves.
constexpr int kPatienceTasks = 60;

ModelSource tiny_model() {
  const auto copy = [](const std::string& name, const char* source) {
    write_scratch("request/" + name, ModelText(tests_folder() / "text/data" / source).view());
  };
  copy("tokenizer.json", "markers/tokenizer.json");
  copy("chat_template.jinja", "chat/qwen.jinja");
  write_scratch("request/tokenizer_config.json", R"({"bos_token": "<s>", "eos_token": "</s>"})");
  const std::filesystem::path config = write_scratch("request/config.json", R"({
      "model_type": "llama", "vocab_size": 400, "hidden_size": 8, "intermediate_size": 8,
      "num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 768})");
  return {.engine = {.folder = config.parent_path(),
                     .random_weights = true,
                     .device = Device::kCpu,
                     .max_num_seqs = 2,
                     .kv_cache_tokens = 4096,
                     .threads = 1},
          .name = "tiny"};
}

// All of the server's threads are the one that waits for the answer.
struct Mailbox {
  std::mutex mutex;
  std::condition_variable has_news;
  std::deque<Exchange::Task> tasks;
  std::string answer;
  bool is_over = false;  // The exchange has been destroyed.

  Exchange::Task next_task() {
    std::unique_lock lock(mutex);
    has_news.wait(lock, [&] { return is_over || !tasks.empty(); });
    if (tasks.empty()) return nullptr;
    Exchange::Task task = std::move(tasks.front());
    tasks.pop_front();
    return task;
  }
};

class MailboxChannel final : public Channel {
 public:
  explicit MailboxChannel(Mailbox& mailbox) : mailbox_(mailbox) {}
  ~MailboxChannel() override {
    write([&] { mailbox_.is_over = true; });
  }
  MailboxChannel(const MailboxChannel&) = delete;
  MailboxChannel& operator=(const MailboxChannel&) = delete;

  void send(std::string_view bytes, Then /*then*/) override {
    write([&] { mailbox_.answer += bytes; });
  }
  void post(Threads /*threads*/, Exchange::Task task) override {
    write([&] { mailbox_.tasks.push_back(std::move(task)); });
  }

 private:
  void write(const auto& change) {
    const std::scoped_lock lock(mailbox_.mutex);
    change();
    mailbox_.has_news.notify_one();
  }

  Mailbox& mailbox_;
};

// In HTTP/1.0, whose streams have no chunks.
std::string as_http(std::string_view input) {
  const size_t gap = std::min(input.find("\n\n"), input.size());
  const std::string_view body = input.substr(std::min(gap + 2, input.size()));
  std::istringstream head{std::string(input.substr(0, gap))};
  std::string line;
  std::getline(head, line);
  std::string http = fmt::format("{} {} HTTP/1.0\r\n", body.empty() ? "GET" : "POST", line);
  while (std::getline(head, line)) http += line + "\r\n";
  return fmt::format("{}Content-Length: {}\r\n\r\n{}", http, body.size(), body);
}

void check_answer(const std::string& answer) {
  const auto check = [&](bool holds) {
    if (!holds) throw Error("a broken answer: {}", answer);
  };
  check(answer.starts_with("HTTP/1.1 2") || answer.starts_with("HTTP/1.1 4"));
  const size_t gap = answer.find("\r\n\r\n");
  const std::string head = answer.substr(0, gap);
  std::istringstream body(answer.substr(gap + 4));
  if (head.find("Type: application/json") != std::string::npos) {
    return check(nlohmann::json::accept(body));
  }
  if (head.find("Type: text/event-stream") == std::string::npos) return;
  for (std::string line; std::getline(body, line);) {
    if (line.empty() || line.starts_with("event: ") || line == "data: [DONE]") continue;
    check(line.starts_with("data: ") && nlohmann::json::accept(line.substr(6)));
  }
}

}  // namespace

void request(std::string_view input) {
  static Service service;
  static const Router router(all_routes(service, {}, [] {}), {}, service);
  if (!service.find_model()) service.load(tiny_model());

  RequestParser parser(1 << 20);
  parser.add(as_http(input));
  std::optional<ParsedRequest> parsed = parser.next();
  if (!parsed) return;
  Mailbox mailbox;
  const std::weak_ptr<HttpExchange> exchange =
      router.dispatch(std::move(*parsed), std::make_unique<MailboxChannel>(mailbox));
  int tasks = 0;
  while (const Exchange::Task task = mailbox.next_task()) {
    task();
    if (++tasks < kPatienceTasks) continue;
    if (const auto running = exchange.lock()) running->client_left();
  }
  if (tasks < kPatienceTasks || !mailbox.answer.empty()) check_answer(mailbox.answer);
  service.check_health();
}

}  // namespace warploom::fuzz
