// A call to one of the two completion routes, translated.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "engine/replies.h"
#include "server/json.h"
#include "server/route.h"

namespace warploom::openai {

inline constexpr int kMaxChoices = 2048;                     // Prompts times n.
inline constexpr size_t kMaxPromptTokens = size_t{1} << 24;  // Of all choices, each with its copy.

struct Job {
  std::vector<Request> requests;
  ReplyOptions options;
  std::map<std::string, std::string> field_names;  // The client's, where the engine's differ.

  bool stream = false;
  bool include_usage = false;
  bool return_token_ids = false;

  std::string_view id_prefix;
  std::string_view object;
  bool prompt_ids_in_choice = false;  // Otherwise beside `choices`.
  // Adds the route's own fields to choice `index`: for each piece, or once for the whole reply.
  std::function<void(Json& choice, size_t index, const ReplyPiece& piece, bool first)> write_choice;
};

// These throw FieldError.
Job read_completion(const Field& body, const TextEngine& model);
Job read_chat(const Field& body, const TextEngine& model);

// What the two have in common. The job's one request still lacks its prompt.
Job read_shared_fields(const Field& body, const TextEngine& model);

// Submits the job, and sends its replies or its error to `exchange`.
void answer(Job job, TextEngine& model, const std::string& model_name,
            const std::shared_ptr<Exchange>& exchange);

}  // namespace warploom::openai
