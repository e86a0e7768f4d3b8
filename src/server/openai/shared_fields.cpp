#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "server/openai/job.h"

namespace warploom::openai {
namespace {

constexpr size_t kMaxStopTokens = 1024;

// Fields that change the answer at OpenAI or vLLM and that we lack, each with the values that ask
// for nothing. To ignore one would answer another question than the client's.
constexpr std::string_view kUnsupported = R"({
  "tools": [[]], "tool_choice": ["none", "auto"],
  "functions": [[]], "function_call": ["none", "auto"],
  "response_format": [{"type": "text"}], "structured_outputs": [],
  "guided_json": [], "guided_regex": [], "guided_choice": [], "guided_grammar": [],
  "modalities": [["text"]], "audio": [], "web_search_options": [], "prompt_embeds": [],
  "suffix": [""], "use_beam_search": [false], "min_tokens": [0], "prompt_logprobs": [],
  "allowed_token_ids": [], "bad_words": [[]], "truncate_prompt_tokens": [], "cache_salt": [],
  "include_stop_str_in_output": [false], "skip_special_tokens": [true],
  "return_tokens_as_token_ids": [false], "chat_template": [], "documents": [[]],
  "add_generation_prompt": [true], "continue_final_message": [false]
})";

void refuse_unsupported(const Field& body) {
  static const Json unsupported = Json::parse(kUnsupported);
  for (const auto& [name, harmless] : unsupported.items()) {
    const Field field = body[name];
    if (field && std::find(harmless.begin(), harmless.end(), field.json()) == harmless.end()) {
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
  std::vector<std::string> strings(stop.size());
  for (size_t i = 0; i < strings.size(); ++i) strings[i] = stop.item(i).string();
  return strings;
}

std::vector<TokenId> read_stop_tokens(const Field& ids) {
  if (ids.size() > kMaxStopTokens) ids.refuse(fmt::format("at most {} ids", kMaxStopTokens));
  return ids.tokens();
}

}  // namespace

Job read_shared_fields(const Field& body, const TextEngine& model) {
  refuse_unsupported(body);
  Job job;
  Request& request = job.requests.emplace_back(model.new_request());
  read_sampling(body, request.sampling);
  request.logit_bias = read_logit_bias(body["logit_bias"]);
  request.ignore_eos = body["ignore_eos"].boolean(false);
  request.stop_strings = read_stop_strings(body["stop"]);
  check_stop_strings(request.stop_strings, model.tokenizer());
  request.stop_tokens = read_stop_tokens(body["stop_token_ids"]);
  for (const char* name : {"max_tokens", "max_completion_tokens"}) {
    if (const Field limit = body[name]) {
      request.max_tokens = limit.integer(0);
      job.field_names["max_tokens"] = name;
    }
  }

  if (const Field n = body["n"]) job.options.samples = n.integer(1, kMaxChoices);
  if (const Field best_of = body["best_of"]; best_of && best_of.integer(1) > job.options.samples) {
    throw FieldError("best_of", "best_of above n is not supported; leave it out");
  }
  job.stream = body["stream"].boolean(false);
  job.include_usage = body["stream_options"]["include_usage"].boolean(false);
  job.return_token_ids = body["return_token_ids"].boolean(false);
  return job;
}

}  // namespace warploom::openai
