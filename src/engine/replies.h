// Turns the engine's events into text, reasoning and tool calls, for every front end.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/text_engine.h"
#include "text/reply_syntax.h"

namespace warploom {

inline constexpr size_t kMaxStopStrings = 64;
inline constexpr size_t kMaxStopStringBytes = 1024;

// Throws FieldError for stop strings past those limits, or for any without a tokenizer.
void check_stop_strings(const std::vector<std::string>& strings, const Tokenizer* tokenizer);

// What a reply has grown by. Its last piece, and only that, has `finish`, which is never kError.
// Within a piece the model wrote `reasoning`, then `text`, then `tool_calls`; all may be empty.
// Every string is valid UTF-8.
struct ReplyPiece {
  std::vector<ScoredToken> prompt;  // With prompt_logprobs: all of them, in the first piece.
  std::vector<ScoredToken> generated;
  // For each of `generated`: the characters that it completes, whatever becomes of them. A special
  // token has its spelling.
  std::vector<std::string> token_texts;
  std::string reasoning;  // Only gpt-oss may reason again after a text.
  std::string text;
  std::vector<ToolCallDelta> tool_calls;
  std::optional<std::chrono::steady_clock::time_point> scheduled;  // As in Event,
  std::string weight_version;                                      // and so is this.

  std::optional<FinishReason> finish;
  // With FinishReason::kStop. There may be neither a string nor a token.
  std::optional<std::string> stop_string;
  std::optional<TokenId> stop_token;  // One of the request's, or an end token of the model.
  bool called_tools = false;          // It has calls, and was not cut short inside one.

  // Joins the deltas of each call, so that a whole reply has one for each.
  void append(ReplyPiece next);
};

struct Usage {
  int64_t prompt_tokens = 0;  // A prompt counts once, however many samples it has.
  int64_t cached_tokens = 0;
  int64_t generated_tokens = 0;
  int64_t reasoning_tokens = 0;  // Of the generated ones, with the markers around the reasoning.
};

struct ReplyOptions {
  int samples = 1;                // Of each request, with seeds that count up from its own.
  bool continues_prompt = false;  // As a completion does. A chat's reply starts a new text.
  bool keep_stop = false;         // The text includes the stop string or token that ends it.
  bool keep_special_tokens = false;
  ReplySyntax syntax;  // From TextEngine::prepare_chat.
};

// As TextEngine::prepare_chat, and sets all that `options` has to know of the chat.
void apply_chat(const TextEngine& model, const Chat& chat, Request& request, ReplyOptions& options);

// The replies to requests that were made together. Reply i is sample i % samples of request
// i / samples. They live until the engine has finished them all.
//
// `post` hands a task to another thread than the engine's, which runs them in order and one at a
// time. That thread calls the listener and every method here. When the engine fails a request,
// the task throws: InputError if the request is at fault, and otherwise Error.
class Replies {
 public:
  using Post = std::function<void(std::function<void()>)>;
  using Listener = std::function<void(const Replies&, size_t index, ReplyPiece)>;

  // Queues all the requests or throws, like Engine::submit. `model` outlives the replies.
  static std::shared_ptr<Replies> start(TextEngine& model, const std::vector<Request>& requests,
                                        const ReplyOptions& options, const Post& post,
                                        Listener listener);

  Replies(Engine& engine, size_t samples, Listener listener);  // For start().
  ~Replies();
  Replies(const Replies&) = delete;
  Replies& operator=(const Replies&) = delete;

  void cancel();  // Each reply still gets its last piece.
  bool finished() const;
  Usage usage() const;

 private:
  class Reply;

  void receive(size_t index, Event event);

  Engine& engine_;
  size_t samples_;
  Listener listener_;
  std::vector<Reply> replies_;
  std::vector<RequestId> ids_;
  size_t finished_ = 0;
};

}  // namespace warploom
