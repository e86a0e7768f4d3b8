#include "cli/terminal_reply.h"

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <iostream>

#include "base/error.h"
#include "cli/inbox.h"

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
        const bool reasoned = !whole.reasoning.empty() || !piece.reasoning.empty();
        const bool text_starts = whole.text.empty() && !piece.text.empty();
        std::cout << piece.reasoning << (reasoned && text_starts ? "\n\n" : "") << piece.text
                  << (piece.finish ? "\n" : "") << std::flush;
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
  return {std::move(whole.reasoning), std::move(whole.text),
          whole.finish == FinishReason::kCancelled};
}

}  // namespace warploom
