#include "server/generation.h"

#include <algorithm>

#include "server/route.h"

namespace warploom {

std::string Generation::client_name(const std::string& field) const {
  const auto name = field_names.find(field);
  return name != field_names.end() ? name->second : field;
}

void Generation::rethrow_renamed(const FieldError& error) const {
  if (!field_names.contains(error.field())) throw;
  throw FieldError(client_name(error.field()), "{}", error.what());
}

void refuse_if_cancelled(const ReplyPiece& piece) {
  if (piece.finish == FinishReason::kCancelled) {
    throw HttpError(503, "", "the reply was cancelled; send the request again");
  }
}

Grammar read_schema(const Field& schema) {
  if (!schema) schema.refuse("a JSON schema");
  return {Grammar::Kind::kJsonSchema,
          schema.is_string() ? schema.string() : to_text(schema.json())};
}

void check_answer_size(const Generation& generation) {
  const int context = generation.model->text.info().max_model_len;
  int64_t logprobs = 0;
  for (const Request& request : generation.requests) {
    const int top = request.sampling.top_logprobs;
    const int64_t prompt = std::min<int64_t>(std::ssize(request.prompt), context);
    const int64_t reply = std::min<int64_t>(request.max_tokens.value_or(context), context - prompt);
    const int64_t scored =
        (request.prompt_logprobs ? prompt : 0) + (top != kNoLogprobs ? reply : 0);
    logprobs += generation.options.samples * scored * (std::max(top, 0) + 1);
  }
  if (logprobs <= kMaxLogprobsInAnswer) return;
  throw FieldError(generation.client_name("top_logprobs"),
                   "the answer could hold {} logprobs, but one that is not streamed may hold {}; "
                   "stream it, or ask for fewer choices, tokens or top logprobs",
                   logprobs, kMaxLogprobsInAnswer);
}

}  // namespace warploom
