#include "server/generation.h"

#include <algorithm>

namespace warploom {

void apply_chat(const TextEngine& model, const Chat& chat, Request& request,
                ReplyOptions& options) {
  options.syntax = model.prepare_chat(chat, request);
  options.continues_prompt = chat.end == PromptEnd::kOpenMessage;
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
  const auto name = generation.field_names.find("top_logprobs");
  throw FieldError(name != generation.field_names.end() ? name->second : "top_logprobs",
                   "the answer could hold {} logprobs, but one that is not streamed may hold {}; "
                   "stream it, or ask for fewer choices, tokens or top logprobs",
                   logprobs, kMaxLogprobsInAnswer);
}

}  // namespace warploom
