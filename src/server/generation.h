// A call's work for the engine, and the steps that the protocols share in filling it in. They throw
// FieldError.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "engine/replies.h"
#include "server/json.h"
#include "server/served_model.h"

namespace warploom {

inline constexpr int64_t kMaxLogprobsInAnswer = int64_t{1} << 24;

// The callbacks run on the exchange's reply thread, and one that throws ends the answer with an
// error and cancels the replies.
struct Generation {
  std::shared_ptr<ServedModel> model;  // It stays loaded until both callbacks are destroyed.
  std::vector<Request> requests;
  ReplyOptions options;
  std::map<std::string, std::string> field_names;  // The client's, where the engine's differ.
  std::optional<std::string> giver;  // Set if the prompts' pages are handed over, by whom.

  std::function<void()> on_start;  // Optional. The engine has accepted all: events may begin.
  Replies::Listener on_piece;

  std::string client_name(const std::string& field) const;
  // From the handler that caught it. One that needs no other name keeps its type and its status.
  [[noreturn]] void rethrow_renamed(const FieldError& error) const;
};

// JSON has no infinity and no NaN, so this gives OpenAI's stand-in for them.
inline float finite(float logprob) { return std::max(-9999.0F, logprob); }

// For a protocol that has no such finish reason. Throws HttpError.
void refuse_if_cancelled(const ReplyPiece& piece);

Grammar read_schema(const Field& schema);  // An object, or its text.

// For an answer that is not streamed, and so is held whole: refuses one that could pass the limit.
void check_answer_size(const Generation& generation);

}  // namespace warploom
