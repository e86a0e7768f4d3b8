#include "server/openai/shared_fields.h"

#include <algorithm>
#include <charconv>

#include "server/generation.h"
#include "server/openai/kv_transfer.h"
#include "server/openai/output_format.h"

namespace warploom::openai {
namespace {

constexpr size_t kMaxStopTokens = 1024;
constexpr size_t kMaxBadWords = 1024;
constexpr size_t kMaxBadWordBytes = 256;
constexpr size_t kMaxSaltBytes = 1024;
constexpr size_t kMaxTokensInAll = size_t{1} << 24;

// Fields that change the answer at OpenAI or vLLM and that we lack, each with the JSON that asks
// for nothing. To ignore one would answer another question than the client's.
constexpr std::pair<const char*, std::string_view> kUnsupported[] = {
    {"web_search_options", ""},   {"prompt_embeds", ""},       {"suffix", R"("")"},
    {"use_beam_search", "false"}, {"logits_processors", "[]"},
};

void refuse_unsupported(const Field& body) {
  if (const Field kinds = body["modalities"]; kinds && to_text(kinds.json()) != R"(["text"])") {
    kinds.refuse(R"(["text"], as only text is served)");
  }
  if (const Field audio = body["audio"]) audio.refuse("left out, as only text is served");
  for (const auto& [name, harmless] : kUnsupported) {
    if (const Field field = body[name]; field && to_text(field.json()) != harmless) {
      throw FieldError(name, "{} is not supported; leave it out", name);
    }
  }
}

void read_sampling(const Field& body, SamplingParams& sampling) {
  if (const Field seed = body["seed"]) sampling.seed = seed.bits();
  if (const Field top_k = body["top_k"]) sampling.top_k = top_k.integer(-1);
  sampling.temperature = body["temperature"].number(sampling.temperature);
  sampling.top_p = body["top_p"].number(sampling.top_p);
  sampling.min_p = body["min_p"].number(sampling.min_p);
  sampling.repetition_penalty = body["repetition_penalty"].number(sampling.repetition_penalty);
  sampling.presence_penalty = body["presence_penalty"].number(sampling.presence_penalty);
  sampling.frequency_penalty = body["frequency_penalty"].number(sampling.frequency_penalty);
}

std::vector<LogitBias> read_logit_bias(const Field& biases) {
  std::vector<LogitBias> read;
  for (const std::string& key : biases.keys()) {
    TokenId token = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), token);
    if (error != std::errc() || end != key.data() + key.size()) {
      throw FieldError(biases.name(), "the keys of {} must be token ids, but one is '{:.40}'",
                       biases.name(), key);
    }
    if (const Field bias = biases[key]) read.push_back({token, bias.number()});
  }
  return read;
}

std::vector<std::string> read_stop_strings(const Field& stop) {
  if (stop.is_string()) return {stop.string()};
  if (stop && !stop.is_list()) stop.refuse("a string or a list of strings");
  return stop.strings();
}

std::vector<TokenId> read_ids(const Field& ids, size_t least, size_t most) {
  if (ids && (ids.size() < least || ids.size() > most)) {
    ids.refuse(fmt::format("a list of {} to {} token ids", least, most));
  }
  return ids.tokens();
}

std::vector<std::vector<TokenId>> read_bad_words(const Field& words, const Tokenizer* tokenizer) {
  if (words.size() > kMaxBadWords) words.refuse(fmt::format("at most {} words", kMaxBadWords));
  std::vector<std::vector<TokenId>> sequences;
  for (size_t i = 0; i < words.size(); ++i) {
    if (tokenizer == nullptr) words.refuse("left out for a model without tokenizer.json");
    const Field item = words.item(i);
    std::string word = item.string();
    word.erase(0, word.find_first_not_of(' '));
    if (word.empty() || word.size() > kMaxBadWordBytes) {
      item.refuse(fmt::format("a word of 1 to {} bytes", kMaxBadWordBytes));
    }
    sequences.push_back(tokenizer->encode(word, SpecialTokens::kWithout));
    sequences.push_back(tokenizer->encode(" " + word, SpecialTokens::kWithout));
  }
  return sequences;
}

void read_stopping(const Field& body, const TextEngine& model, Request& request) {
  request.ignore_eos = body["ignore_eos"].boolean(false);
  request.stop_strings = read_stop_strings(body["stop"]);
  check_stop_strings(request.stop_strings, model.tokenizer());
  request.stop_tokens = read_ids(body["stop_token_ids"], 0, kMaxStopTokens);
  if (const Field least = body["min_tokens"]) request.min_tokens = least.integer(0);
}

void read_scheduling(const Field& body, Request& request) {
  if (const Field priority = body["priority"]) {
    request.priority = static_cast<int64_t>(priority.bits());
  }
  if (const Field salt = body["cache_salt"]) {
    request.cache_salt = salt.string();
    if (request.cache_salt.size() > kMaxSaltBytes) {
      salt.refuse(fmt::format("at most {} bytes", kMaxSaltBytes));
    }
  }
}

}  // namespace

Generation read_generation(const Call& call) {
  const Field& body = call.body;
  const TextEngine& model = call.model->text;
  refuse_unsupported(body);
  Generation generation{.model = call.model};
  Request& request = generation.requests.emplace_back(model.new_request());
  read_sampling(body, request.sampling);
  read_stopping(body, model, request);
  read_scheduling(body, request);
  read_kv_transfer(call, generation);
  request.logit_bias = read_logit_bias(body["logit_bias"]);
  request.allowed_tokens = read_ids(body["allowed_token_ids"], 1, model.info().model.vocabulary);
  request.banned_sequences = read_bad_words(body["bad_words"], model.tokenizer());
  for (const char* name : {"max_tokens", "max_completion_tokens", "max_output_tokens"}) {
    if (const Field limit = body[name]) {
      request.max_tokens = limit.integer(0);
      generation.field_names["max_tokens"] = name;
    }
  }

  ReplyOptions& options = generation.options;
  options.keep_stop = body["include_stop_str_in_output"].boolean(false);
  options.keep_special_tokens = !body["skip_special_tokens"].boolean(true);
  if (const Field n = body["n"]) options.samples = n.integer(1, kMaxChoices);
  if (const Field best_of = body["best_of"]; best_of && best_of.integer(1) > options.samples) {
    throw FieldError("best_of", "best_of above n is not supported; leave it out");
  }
  return generation;
}

bool truncate_prompt(const Call& call, Request& request) {
  const Field limit = call.body["truncate_prompt_tokens"];
  if (!limit) return false;
  ptrdiff_t kept = limit.integer(-1);
  if (kept == 0) limit.refuse("positive, or -1 for as many as fit");
  if (kept < 0) {
    kept = std::max(call.model->text.info().max_model_len - request.max_tokens.value_or(1), 1);
  }
  const Field side = call.body["truncation_side"];
  const bool right = side && side.string() == "right";
  if (side && !right && side.string() != "left") side.refuse("left or right");

  std::vector<TokenId>& prompt = request.prompt;
  if (std::ssize(prompt) <= kept) return false;
  if (!right) prompt.erase(prompt.begin(), prompt.end() - kept);
  prompt.resize(kept);
  return true;
}

void prepare_chat(const Call& call, Chat& chat, const Field& format, Generation& generation) {
  if (auto output = read_output_format(call.body, format)) {
    chat.format = std::move(output->grammar);
    chat.format_field = std::move(output->field);
  }
  Request& request = generation.requests.front();
  try {
    apply_chat(call.model->text, chat, request, generation.options);
  } catch (const FieldError& error) {
    generation.rethrow_renamed(error);
  }
  truncate_prompt(call, request);
  check_total_size(request, 1, request.prompt.size(), generation.options.samples);
}

void check_total_size(const Request& settings, size_t prompts, size_t prompt_tokens, int samples) {
  size_t listed = settings.allowed_tokens.size();
  for (const auto& sequence : settings.banned_sequences) listed += sequence.size();
  if ((prompt_tokens + prompts * listed) * samples <= kMaxTokensInAll) return;
  throw FieldError("n",
                   "with n = {}, the choices' prompts, allowed_token_ids and bad_words are more "
                   "than {} tokens in all; split the request",
                   samples, kMaxTokensInAll);
}

}  // namespace warploom::openai
