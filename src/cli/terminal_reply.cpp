#include "cli/terminal_reply.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <iostream>
#include <mutex>

#include "base/error.h"

namespace warploom {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// While one exists, Ctrl-C sets a flag instead of ending the program.
class CtrlC {
 public:
  CtrlC() : previous_(std::signal(SIGINT, [](int) { pressed_ = true; })) {}
  ~CtrlC() { std::signal(SIGINT, previous_); }
  CtrlC(const CtrlC&) = delete;
  CtrlC& operator=(const CtrlC&) = delete;

  static bool take() { return pressed_.exchange(false); }

 private:
  static inline std::atomic<bool> pressed_ = false;
  void (*previous_)(int);
};

// Tasks from the engine's thread for this one.
class Inbox {
 public:
  void post(std::function<void()> task) {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    posted_.notify_one();
  }

  // Waits only briefly, since a signal handler cannot wake it.
  void run_posted() {
    std::unique_lock lock(mutex_);
    posted_.wait_for(lock, std::chrono::milliseconds(50), [this] { return !tasks_.empty(); });
    const auto tasks = std::exchange(tasks_, {});
    lock.unlock();
    for (const auto& task : tasks) task();
  }

 private:
  std::mutex mutex_;
  std::condition_variable posted_;
  std::vector<std::function<void()>> tasks_;
};

void print_speed(const Usage& usage, Seconds to_first_token, Seconds after_it, bool cut) {
  std::string line = fmt::format("{} prompt tokens in {:.2f} s, {} generated", usage.prompt_tokens,
                                 to_first_token.count(), usage.generated_tokens);
  if (usage.generated_tokens > 1) {
    line += fmt::format(" at {:.1f} tokens/s",
                        static_cast<double>(usage.generated_tokens - 1) / after_it.count());
  }
  fmt::print(stderr, "[{}{}]\n", line, cut ? ", cut at the token limit" : "");
}

}  // namespace

PrintedReply print_reply(TextEngine& model, const Request& request, const ReplyOptions& options) {
  const CtrlC ctrl_c;
  const auto inbox = std::make_shared<Inbox>();  // After an exception the engine may still post.
  const Clock::time_point start = Clock::now();
  std::optional<Clock::time_point> first_token;
  ReplyPiece whole;

  const auto replies = Replies::start(
      model, {request}, options,
      [weak = std::weak_ptr(inbox)](std::function<void()> task) {
        if (const auto open = weak.lock()) open->post(std::move(task));
      },
      [&](const Replies&, size_t, ReplyPiece piece) {
        if (!first_token) first_token = Clock::now();
        std::cout << piece.text << (piece.finish ? "\n" : "") << std::flush;
        if (!std::cout) throw Error("cannot write the reply to standard output");
        whole.append(std::move(piece));
      });
  while (!replies->finished()) {
    inbox->run_posted();
    if (CtrlC::take()) replies->cancel();
  }

  const Clock::time_point first = first_token.value_or(start);
  print_speed(replies->usage(), first - start, Clock::now() - first,
              whole.finish == FinishReason::kLength);
  return {std::move(whole.text), whole.finish == FinishReason::kCancelled};
}

}  // namespace warploom
