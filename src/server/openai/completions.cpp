#include <algorithm>

#include "server/openai/answer.h"
#include "server/openai/output_format.h"
#include "server/openai/shared_fields.h"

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

// `text` is null unless `tokens` are all of it.
Logprobs::Echo echo_of(const std::string* text, const std::vector<TokenId>& tokens,
                       const Tokenizer* tokenizer) {
  if (tokens.empty()) return {};  // The engine refuses it.
  if (text != nullptr) return {*text, tokens.front()};
  return {tokenizer != nullptr ? tokenizer->decode(tokens, SpecialTokens::kWith) : "",
          tokens.front()};
}

struct ChoiceWriter {
  Logprobs logprobs;
  size_t samples;
  bool special_tokens_show;
  std::vector<Logprobs::Echo> echoes;  // For each prompt, with `echo`.
  std::vector<ptrdiff_t> offsets;      // For each choice.

  void operator()(JsonText& choice, size_t index, const ReplyPiece& piece, bool first) {
    const Logprobs::Echo* echo = first && !echoes.empty() ? &echoes[index / samples] : nullptr;
    choice.add("text", echo != nullptr ? echo->text + piece.text : piece.text);
    choice.add("logprobs", logprobs.of_reply()
                               ? logprobs.completion_lists(echo, piece.prompt, piece.generated,
                                                           special_tokens_show, offsets[index])
                               : JsonText());
  }
};

}  // namespace

void handle_completion(const Call& call) {
  const Field& body = call.body;
  const TextEngine& model = call.model->text;
  Generation generation = read_generation(call);
  generation.options.continues_prompt = true;
  generation.field_names["top_logprobs"] = "logprobs";
  const int samples = generation.options.samples;
  const bool echo = body["echo"].boolean(false);
  const SpecialTokens special =
      body["add_special_tokens"].boolean(true) ? SpecialTokens::kWith : SpecialTokens::kWithout;
  std::optional<int> top;
  if (const Field count = body["logprobs"]) top = count.integer(0, kMaxTopLogprobs);
  const Logprobs logprobs(top, body, model.tokenizer());

  Request settings = std::move(generation.requests.front());
  generation.requests.clear();
  logprobs.ask_for(settings);
  if (echo && top) settings.prompt_logprobs = true;
  if (const auto format = read_output_format(body, body["response_format"])) {
    settings.constraint = model.compile(format->grammar, format->field);
  }

  ChoiceWriter writer{logprobs, static_cast<size_t>(samples),
                      generation.options.keep_special_tokens};
  size_t prompt_tokens = 0;
  for (const Field& prompt : split_prompts(body["prompt"], samples)) {
    Request& request = generation.requests.emplace_back(settings);
    settings.stop_strings.clear();  // The first request's hold for all.
    const std::string* text = prompt.is_list() ? nullptr : &prompt.string();
    request.prompt = text != nullptr ? model.encode(*text, special) : prompt.tokens();
    if (truncate_prompt(call, request)) text = nullptr;
    prompt_tokens += request.prompt.size();
    check_total_size(settings, generation.requests.size(), prompt_tokens, samples);

    const int length = std::max(kDefaultMaxTokens, request.min_tokens);
    const auto room = model.info().max_model_len - std::ssize(request.prompt);
    if (!request.max_tokens && room > length) request.max_tokens = length;
    if (echo) writer.echoes.push_back(echo_of(text, request.prompt, model.tokenizer()));
  }
  writer.offsets.resize(generation.requests.size() * samples);

  answer(call, std::move(generation), logprobs,
         {.id_prefix = "cmpl-",
          .object = "text_completion",
          .chunk_object = "text_completion",
          .prompt_in_choice = true,
          .write_choice = std::move(writer)});
}

}  // namespace warploom::openai
