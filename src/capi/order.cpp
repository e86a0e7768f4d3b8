#include "capi/order.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <string_view>

#include "capi/boundary.h"
#include "engine/validation.h"
#include "server/openai/chat_body.h"

namespace warploom::capi {
namespace {

constexpr std::array<std::string_view, 10> kChatKeys{"messages",
                                                     "tools",
                                                     "tool_choice",
                                                     "parallel_tool_calls",
                                                     "reasoning_effort",
                                                     "chat_template_kwargs",
                                                     "documents",
                                                     "add_generation_prompt",
                                                     "continue_final_message",
                                                     "add_special_tokens"};

std::vector<TokenId> tokens_of(const int32_t* tokens, size_t count, const char* name) {
  const std::span<const TokenId> given = array_of(tokens, count, name);
  return {given.begin(), given.end()};
}

Body parse_chat(const char* text) {
  try {
    return parse_body(text);
  } catch (const InputError& error) {
    throw FieldError("chat_json", "chat_json: {}", error.what());
  }
}

Chat read_chat(const char* text) {
  const Body json = parse_chat(text);
  const Field body(*json);
  for (const std::string& key : body.keys()) {
    if (std::ranges::count(kChatKeys, key) > 0) continue;
    throw FieldError("chat_json", "chat_json has the unknown key '{}'; it takes {}", key,
                     fmt::join(kChatKeys, ", "));
  }
  return openai::read_chat(body);
}

std::optional<Grammar> read_format(const warploom_request& given) {
  const auto with_text = [&](Grammar::Kind kind) {
    return Grammar{kind, non_null(given.format_text, "format_text")};
  };
  switch (given.format) {
    case WARPLOOM_FORMAT_JSON_SCHEMA:
      return with_text(Grammar::Kind::kJsonSchema);
    case WARPLOOM_FORMAT_REGEX:
      return with_text(Grammar::Kind::kRegex);
    case WARPLOOM_FORMAT_GRAMMAR:
      return with_text(Grammar::Kind::kEbnf);
    case WARPLOOM_FORMAT_TEXT:
    case WARPLOOM_FORMAT_JSON_OBJECT:
      if (given.format_text != nullptr && *given.format_text != '\0') {
        throw FieldError("format", "format_text is set; set format to a schema, regex or grammar");
      }
      if (given.format == WARPLOOM_FORMAT_TEXT) return std::nullopt;
      return Grammar::json_object();
    default:
      throw FieldError("format", "format is {}; it must be a WARPLOOM_FORMAT_", given.format);
  }
}

void read_prompt(const TextEngine& model, const warploom_request& given, Order& order) {
  const std::array forms{given.text != nullptr, given.chat_json != nullptr, given.token_count > 0};
  if (std::ranges::count(forms, true) != 1) {
    throw FieldError("prompt", "give a prompt in exactly one of text, chat_json and tokens");
  }
  Request& request = order.request;
  const std::optional<Grammar> format = read_format(given);
  if (given.chat_json != nullptr) {
    Chat chat = read_chat(given.chat_json);
    chat.format = format;
    chat.format_field = "format";
    apply_chat(model, chat, request, order.reply);
    return;
  }
  if (given.text != nullptr && given.text_size == 0 && *given.text != '\0') {
    throw FieldError("text_size", "text_size is 0; set it to the text's length in bytes");
  }
  request.prompt = given.text != nullptr
                       ? model.encode({given.text, given.text_size}, SpecialTokens::kWith)
                       : tokens_of(given.tokens, given.token_count, "tokens");
  if (format) request.constraint = model.compile(*format, "format");
  order.reply.continues_prompt = true;
}

void read_sampling(const warploom_request& given, Request& request) {
  request.sampling = {.seed = given.has_seed ? given.seed : request.sampling.seed,
                      .temperature = given.temperature,
                      .top_k = given.top_k,
                      .top_p = given.top_p,
                      .min_p = given.min_p,
                      .repetition_penalty = given.repetition_penalty,
                      .presence_penalty = given.presence_penalty,
                      .frequency_penalty = given.frequency_penalty,
                      .top_logprobs = given.logprobs};
  request.prompt_logprobs = given.prompt_logprobs;
  if (given.prompt_logprobs && given.logprobs == kNoLogprobs) request.sampling.top_logprobs = 0;
  request.allowed_tokens =
      tokens_of(given.allowed_tokens, given.allowed_token_count, "allowed_tokens");
  for (const auto& [token, bias] :
       array_of(given.logit_bias, given.logit_bias_count, "logit_bias")) {
    request.logit_bias.push_back({token, bias});
  }
}

void read_ending(const TextEngine& model, const warploom_request& given, Request& request) {
  if (given.max_tokens != -1) request.max_tokens = given.max_tokens;
  request.min_tokens = given.min_tokens;
  request.ignore_eos = given.ignore_eos;
  request.stop_tokens = tokens_of(given.stop_tokens, given.stop_token_count, "stop_tokens");
  for (const char* stop : array_of(given.stop_strings, given.stop_string_count, "stop_strings")) {
    request.stop_strings.emplace_back(non_null(stop, "stop_strings"));
  }
  check_stop_strings(request.stop_strings, model.tokenizer());
}

}  // namespace

Clock::time_point from_now(int64_t milliseconds) {
  constexpr std::chrono::milliseconds kCentury = std::chrono::years(100);
  return Clock::now() + std::min(std::chrono::milliseconds(milliseconds), kCentury);
}

warploom_request default_request(const TextEngine& model) {
  const SamplingParams& sampling = model.info().model.default_sampling;
  return {.struct_size = sizeof(warploom_request),
          .max_tokens = -1,
          .temperature = sampling.temperature,
          .top_k = sampling.top_k,
          .top_p = sampling.top_p,
          .min_p = sampling.min_p,
          .repetition_penalty = sampling.repetition_penalty,
          .presence_penalty = sampling.presence_penalty,
          .frequency_penalty = sampling.frequency_penalty,
          .logprobs = kNoLogprobs,
          .stream = true};
}

Order read_order(const TextEngine& model, const warploom_request* request) {
  const warploom_request given = read_struct(request, default_request(model), "request");
  Order order{
      .request = model.new_request(),
      .reply = {.keep_stop = given.keep_stop, .keep_special_tokens = given.keep_special_tokens},
      .stream = given.stream,
      .scores = given.logprobs != kNoLogprobs,
      .user_data = given.user_data};
  if (given.deadline_ms < 0) {
    throw FieldError("deadline_ms", "deadline_ms is {}; it must be positive, or 0 for none",
                     given.deadline_ms);
  }
  if (given.deadline_ms > 0) order.deadline = from_now(given.deadline_ms);
  order.request.priority = given.priority;
  if (given.adapter != nullptr) order.request.adapter = given.adapter;
  if (given.cache_salt != nullptr) order.request.cache_salt = given.cache_salt;
  read_sampling(given, order.request);
  read_ending(model, given, order.request);
  read_prompt(model, given, order);
  if (given.mask != nullptr) {
    if (order.request.constraint) {
      throw FieldError("mask", "the format or the tools already mask this reply; leave one out");
    }
    order.mask =
        std::make_shared<CallerMask>(given.mask, given.mask_user_data, model.info().end_tokens);
    order.request.constraint = order.mask;
  }
  const int vocabulary = model.info().model.vocabulary;
  validate(order.request, vocabulary, model.info().max_model_len);
  // Starting checks this too, but by then a batch's earlier requests are running.
  const CallerMask::Muted muted;
  check_first_token(order.request, model.info().end_tokens, vocabulary);
  return order;
}

}  // namespace warploom::capi
