// Turns the engine's events into text, for every front end.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/text_engine.h"
#include "text/reply_text.h"

namespace warploom {

inline constexpr size_t kMaxStopStrings = 64;
inline constexpr size_t kMaxStopStringBytes = 1024;

// Throws FieldError for stop strings past those limits, or for any without a tokenizer.
void check_stop_strings(const std::vector<std::string>& strings, const Tokenizer* tokenizer);

// What a reply has grown by. Its last piece, and only that, has `finish`, which is never kError.
struct ReplyPiece {
  std::vector<ScoredToken> prompt;  // With prompt_logprobs: all of them, in the first piece.
  std::vector<ScoredToken> generated;
  std::string text;  // Without a stop token's or a stop string's.
  std::optional<FinishReason> finish;

  void append(ReplyPiece next);
};

struct Usage {
  int64_t prompt_tokens = 0;  // A prompt counts once, however many samples it has.
  int64_t cached_tokens = 0;
  int64_t generated_tokens = 0;
};

struct ReplyOptions {
  int samples = 1;                // Of each request, with seeds that count up from its own.
  bool continues_prompt = false;  // As a completion does. A chat's reply starts a new text.
};

// The replies to requests that were made together. Reply i is sample i % samples of request
// i / samples. They live until the engine has finished them all.
//
// `post` hands a task to another thread than the engine's, which runs them in order and one at a
// time. That thread calls the listener and every method here. When the engine fails a request,
// the task throws Error.
class Replies {
 public:
  using Post = std::function<void(std::function<void()>)>;
  using Listener = std::function<void(const Replies&, size_t index, ReplyPiece)>;

  // Queues all the requests or throws, like Engine::submit. `model` outlives the replies.
  static std::shared_ptr<Replies> start(TextEngine& model, const std::vector<Request>& requests,
                                        const ReplyOptions& options, const Post& post,
                                        Listener listener);

  Replies(Engine& engine, size_t samples, Listener listener);  // For start().

  void cancel();
  bool finished() const { return finished_ == replies_.size(); }
  Usage usage() const;

 private:
  struct Reply {
    std::optional<ReplyText> text;
    std::vector<ScoredToken> scored_prompt;  // Until the first piece.
    Usage usage;
    bool finished = false;
  };

  static ReplyPiece advance(Reply& reply, Event event);
  void receive(size_t index, Event event);

  Engine& engine_;
  size_t samples_;
  Listener listener_;
  std::vector<Reply> replies_;
  std::vector<RequestId> ids_;
  size_t finished_ = 0;
};

}  // namespace warploom
