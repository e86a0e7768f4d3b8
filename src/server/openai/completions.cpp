#include <algorithm>
#include <nlohmann/json.hpp>

#include "server/openai/job.h"
#include "server/openai/logprobs.h"

namespace warploom::openai {
namespace {

constexpr int kDefaultMaxTokens = 16;

// One field for each prompt: a string, or a list of token ids.
std::vector<Field> split_prompts(const Field& prompt, int samples) {
  if (prompt.is_string()) return {prompt};
  if (!prompt.is_list()) prompt.refuse("a string, a list of token ids, or a list of either");
  if (!prompt.item(0).is_string() && !prompt.item(0).is_list()) return {prompt};
  if (prompt.size() * samples > kMaxChoices) {
    throw FieldError("prompt", "{} prompts with n = {} are more than {} choices; split the request",
                     prompt.size(), samples, kMaxChoices);
  }
  std::vector<Field> prompts;
  prompts.reserve(prompt.size());
  for (size_t i = 0; i < prompt.size(); ++i) prompts.push_back(prompt.item(i));
  return prompts;
}

struct Echo {
  std::string text;
  TokenId first_token;
};

Echo echo_of(const Field& prompt, const std::vector<TokenId>& tokens, const Tokenizer* tokenizer) {
  Echo echo{.first_token =
                tokens.empty() ? 0 : tokens.front()};  // The engine refuses an empty one.
  if (prompt.is_string()) {
    echo.text = prompt.string();
  } else if (tokenizer != nullptr) {
    echo.text = tokenizer->decode(tokens, SpecialTokens::kWith);
  }
  return echo;
}

struct ChoiceWriter {
  size_t samples;
  std::vector<Echo> echoes;                  // For each prompt, with `echo`.
  std::vector<CompletionLogprobs> logprobs;  // For each choice, with `logprobs`.

  void operator()(Json& choice, size_t index, const ReplyPiece& piece, bool first) {
    const Echo* echo = first && !echoes.empty() ? &echoes[index / samples] : nullptr;
    choice["text"] = echo != nullptr ? echo->text + piece.text : piece.text;
    Json& scores = choice["logprobs"];
    if (logprobs.empty()) return;
    scores = CompletionLogprobs::empty();
    if (echo != nullptr)
      logprobs[index].add_prompt(scores, echo->text, echo->first_token, piece.prompt);
    logprobs[index].add_generated(scores, piece.generated);
  }
};

}  // namespace

Job read_completion(const Field& body, const TextEngine& model) {
  Job job = read_shared_fields(body, model);
  job.options.continues_prompt = true;
  job.id_prefix = "cmpl";
  job.object = "text_completion";
  job.prompt_ids_in_choice = true;
  job.field_names["top_logprobs"] = "logprobs";

  Request settings = std::move(job.requests.back());
  job.requests.clear();
  const bool echo = body["echo"].boolean(false);
  const Field logprobs = body["logprobs"];
  if (logprobs) settings.sampling.top_logprobs = logprobs.integer(0, kMaxTopLogprobs);
  settings.prompt_logprobs = echo && logprobs;
  const SpecialTokens special =
      body["add_special_tokens"].boolean(true) ? SpecialTokens::kWith : SpecialTokens::kWithout;

  ChoiceWriter writer{.samples = static_cast<size_t>(job.options.samples)};
  for (const Field& prompt : split_prompts(body["prompt"], job.options.samples)) {
    Request& request = job.requests.emplace_back(settings);
    request.prompt = prompt.is_list() ? prompt.tokens() : model.encode(prompt.string(), special);
    const auto room = model.info().max_model_len - std::ssize(request.prompt);
    if (!request.max_tokens && room > kDefaultMaxTokens) request.max_tokens = kDefaultMaxTokens;
    if (echo) writer.echoes.push_back(echo_of(prompt, request.prompt, model.tokenizer()));
  }
  if (logprobs) {
    writer.logprobs.assign(job.requests.size() * writer.samples,
                           CompletionLogprobs(model.tokenizer()));
  }
  job.write_choice = std::move(writer);
  return job;
}

}  // namespace warploom::openai
