#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/openai/call.h"
#include "server/openai/json_text.h"
#include "server/openai/logprobs.h"

namespace warploom::openai {

// Turns one reply into the output items of /v1/responses. A whole response is built as a streamed
// one is, only without its events.
class ResponseWriter {
 public:
  // `head` is the response's object, less all that the reply decides.
  ResponseWriter(std::shared_ptr<Exchange> exchange, bool stream, JsonText head,
                 const Logprobs& logprobs);

  void start();
  void add(const Replies& replies, ReplyPiece piece);

 private:
  enum class Kind { kReasoning, kMessage, kCall };

  struct Item {
    Kind kind;
    std::string id;
    std::string call_id;
    std::string name;
    std::string text;  // A call's arguments.
    std::vector<ScoredToken> scores;
  };

  void open(Kind kind, std::string call_id = {}, std::string name = {});
  void extend(Kind kind, const std::string& text);
  void close(std::string_view status);
  void finish(const ReplyPiece& last, const Usage& usage);

  JsonText item_json(std::string_view status) const;
  JsonText part_json() const;
  JsonText place() const;  // The members of an event that point at the open item.
  void send(std::string_view type, JsonText event);

  std::shared_ptr<Exchange> exchange_;
  bool stream_;
  JsonText head_;
  Logprobs logprobs_;

  JsonText closed_ = JsonText::list();
  int closed_count_ = 0;
  std::optional<Item> open_;
  std::vector<ScoredToken> unplaced_;  // Tokens whose text is still held back.
  int64_t events_ = 0;
};

}  // namespace warploom::openai
