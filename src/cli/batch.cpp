#include "cli/batch.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <filesystem>
#include <memory>

#include "base/process.h"
#include "cli/batch_files.h"
#include "cli/inbox.h"
#include "server/openai/routes.h"

namespace warploom {
namespace {

using Clock = std::chrono::steady_clock;

struct BatchArguments {
  ModelArguments model;
  std::string input;
  std::string output;
};

// A bar on a terminal, and in a log a line now and then.
class Progress {
 public:
  Progress(size_t total, size_t done_before)
      : total_(total), done_before_(done_before), done_(done_before) {}
  ~Progress() {
    if (line_is_open_) fmt::print(stderr, "\n");
  }
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void count(bool failed) {
    ++done_;
    failed_ += failed ? 1 : 0;
  }

  size_t failed() const { return failed_; }

  void draw() {
    constexpr size_t kWidth = 25;
    const Clock::time_point now = Clock::now();
    if (now < next_draw_ && done_ < total_) return;
    next_draw_ = now + std::chrono::milliseconds(terminal_ ? 200 : 30'000);
    std::string line =
        fmt::format("[{:<{}}] {}/{} requests, {} failed", std::string(done_ * kWidth / total_, '#'),
                    kWidth, done_, total_, failed_);
    if (const size_t run = done_ - done_before_; run > 0 && done_ < total_) {
      const double seconds = std::chrono::duration<double>(now - start_).count();
      line += fmt::format(", {:.0f} s left", seconds / run * (total_ - done_));
    }
    if (terminal_) {
      fmt::print(stderr, "\r{}\x1b[K", line);
    } else {
      fmt::print(stderr, "{}\n", line);
    }
    line_is_open_ = terminal_;
  }

 private:
  size_t total_;
  size_t done_before_;
  size_t done_;
  size_t failed_ = 0;
  bool terminal_ = stderr_is_terminal();
  bool line_is_open_ = false;
  Clock::time_point start_ = Clock::now();
  Clock::time_point next_draw_;
};

// One line's call to a route. The command's thread is both its request and its reply thread.
class LineExchange final : public Exchange, public std::enable_shared_from_this<LineExchange> {
 public:
  LineExchange(const Route& route, BatchLine line, std::weak_ptr<Inbox> inbox)
      : Exchange({.method = route.method, .path = route.path, .body = std::move(line.body)}),
        route_(route),
        line_(std::move(line)),
        inbox_(std::move(inbox)) {}

  // The line of the output, once there is one.
  const std::string& result() const { return result_; }
  bool failed() const { return failed_; }

  void start() {
    run([this] { route_.handle(shared_from_this()); });
  }

  void abandon() {
    if (abandoned_) std::exchange(abandoned_, {})();
  }

  void add_header(std::string_view, std::string_view) override {}

  void respond_with(int, std::string_view, std::string_view body) override {
    if (result_.empty()) result_ = batch_result(line_, body);
    abandoned_ = {};
  }

  // read_batch has taken `stream` out of the body.
  void begin_events() override { throw Error("a batch cannot stream"); }
  void send_named_event(std::string_view, std::string_view) override {}
  void end_events() override {}

  void post(Task task) override {
    const auto inbox = inbox_.lock();
    if (!inbox) return;
    inbox->post([self = shared_from_this(), task = std::move(task)] { self->run(task); });
  }

  void on_abandoned(Task task) override { abandoned_ = std::move(task); }

 private:
  // A fault that is not the line's own ends the run, which can then be resumed.
  void run(const Task& task) {
    try {
      task();
    } catch (const InputError& refusal) {
      const HttpError error = to_http_error(refusal);
      if (error.status() >= 500) throw;
      if (!result_.empty()) return;
      const ErrorAnswer answer = route_.error_shape(error);
      result_ = batch_failure(line_, answer.status, answer.json, error.what());
      failed_ = true;
      abandon();
    }
  }

  const Route& route_;
  BatchLine line_;
  std::weak_ptr<Inbox> inbox_;  // After an exception the engine may still post.
  Task abandoned_;
  std::string result_;
  bool failed_ = false;
};

// A service waits for its calls, so those that an exception leaves behind are cancelled.
struct OpenLines {
  ~OpenLines() {
    for (const auto& exchange : exchanges) exchange->abandon();
  }

  std::vector<std::shared_ptr<LineExchange>> exchanges;
};

// Files also spell a route as a whole URL, or as Azure does, without "/v1".
const Route* route_of(const std::vector<Route>& routes, BatchLine& line) {
  std::string known;
  for (const Route& route : routes) {
    if (route.method != "POST") continue;
    if (line.url.ends_with(route.path) || route.path == "/v1" + line.url) return &route;
    known += " " + route.path;
  }
  line.problem = fmt::format("url is '{:.100}'; it must be one of{}", line.url, known);
  return nullptr;
}

// Returns how many failed. `total` also counts the lines that an earlier run has answered.
size_t run_lines(const ModelArguments& model, std::vector<BatchLine> lines, size_t total,
                 BatchOutput& output) {
  Service service;
  service.load(
      {.engine = resolve(model), .id = model.model, .name = model.model, .any_name = true});
  const std::vector<Route> routes = openai::routes(service);
  // Enough that the engine has the next request waiting whenever one ends.
  const size_t most_open = 2 * service.model()->text.info().max_num_seqs;
  const auto inbox = std::make_shared<Inbox>();
  OpenLines open_lines;
  auto& open = open_lines.exchanges;
  Progress progress(total, total - lines.size());

  for (auto next = lines.begin(); next != lines.end() || !open.empty(); progress.draw()) {
    for (; next != lines.end() && open.size() < most_open; ++next) {
      if (const Route* route = next->problem.empty() ? route_of(routes, *next) : nullptr) {
        open.push_back(std::make_shared<LineExchange>(*route, std::move(*next), inbox));
        open.back()->start();
      } else {
        output.add(batch_failure(*next, 400, "", next->problem));
        progress.count(/*failed=*/true);
      }
    }
    inbox->run_posted();
    std::erase_if(open, [&](const auto& exchange) {
      if (exchange->result().empty()) return false;
      output.add(exchange->result());
      progress.count(exchange->failed());
      return true;
    });
  }
  return progress.failed();
}

void batch(const BatchArguments& arguments) {
  if (std::error_code absent;
      std::filesystem::equivalent(arguments.input, arguments.output, absent)) {
    throw InputError("{} is the input; choose another output", arguments.output);
  }
  std::vector<BatchLine> lines = read_batch(arguments.input, arguments.model.model);
  const size_t total = lines.size();
  BatchOutput output(arguments.output, lines);
  if (lines.size() < total) {
    fmt::print(stderr, "{} already answers {} of the {} requests\n", arguments.output,
               total - lines.size(), total);
  }
  // Other processes end only with an engine.
  if (lines.empty() && arguments.model.engine.launch.processes == 1) return;
  const size_t failed = run_lines(arguments.model, std::move(lines), total, output);
  if (failed == 0) return;
  throw InputError("{} of the {} requests failed; see `error` in {}, correct them and run again",
                   failed, total, arguments.output);
}

}  // namespace

void add_batch_command(CLI::App& app) {
  const auto arguments = std::make_shared<BatchArguments>();
  CLI::App& command = *app.add_subcommand("batch", "Answer a file in OpenAI's batch format");
  add_model_arguments(command, arguments->model);
  command.add_option("INPUT", arguments->input, "A request on each line")->required();
  command
      .add_option("-o,--output", arguments->output,
                  "A result on each line; an interrupted run goes on in its file")
      ->required();
  command.callback([arguments] {
    if (!ran_as_follower(arguments->model)) batch(*arguments);
  });
}

}  // namespace warploom
