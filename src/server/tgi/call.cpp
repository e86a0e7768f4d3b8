#include "server/tgi/call.h"

#include <algorithm>
#include <string_view>

namespace warploom::tgi {
namespace {

// A reply that has this much room may ask for any length, and ends where the context does.
constexpr int kAmpleRoomTokens = 1024;

// To ignore one of these would answer another question than the client's.
void refuse_unsupported(const Field& parameters) {
  const auto refuse = [](const Field& field) {
    throw FieldError(field.name(), "{} is not supported; leave it out", field.name());
  };
  if (const Field typical_p = parameters["typical_p"]; typical_p.number(1) != 1) refuse(typical_p);
  if (const Field watermark = parameters["watermark"]; watermark.boolean(false)) refuse(watermark);
}

// The checkpoint's defaults do not apply. Any setting that shapes the distribution turns sampling
// on, and so does a body without parameters.
SamplingParams read_sampling(const Field& parameters, uint64_t fresh_seed) {
  const Field seed = parameters["seed"];
  const Field top_k = parameters["top_k"];
  SamplingParams sampling{.seed = seed ? seed.bits() : fresh_seed,
                          .temperature = parameters["temperature"].number(1),
                          .top_k = top_k ? top_k.integer(0) : 0,
                          .top_p = parameters["top_p"].number(1),
                          .repetition_penalty = parameters["repetition_penalty"].number(1),
                          .frequency_penalty = parameters["frequency_penalty"].number(0)};
  const bool sample = parameters["do_sample"].boolean(!parameters) || sampling.temperature != 1 ||
                      sampling.top_k != 0 || sampling.top_p != 1;
  if (!sample) sampling.temperature = 0;
  return sampling;
}

// A special token leaves no text to match, so a string that spells one stops at its id too.
void read_stop(const Field& list, const Tokenizer& tokenizer, Request& request) {
  request.stop_strings = list.strings();
  check_stop_strings(request.stop_strings, &tokenizer);
  for (const std::string& stop : request.stop_strings) {
    const std::optional<TokenId> token = tokenizer.find_piece(stop);
    if (token && !tokenizer.is_text(*token)) request.stop_tokens.push_back(*token);
  }
}

Grammar read_grammar(const Field& grammar) {
  const std::string& type = grammar["type"].string();
  const Field value = grammar["value"];
  if (type == "regex") return {Grammar::Kind::kRegex, value.string()};
  if (type == "json_schema") return read_schema(value["schema"]);
  if (type == "json_object" && !value) return Grammar::json_object();
  if (type != "json" && type != "json_object") {
    grammar["type"].refuse("regex, json, json_object or json_schema");
  }
  return read_schema(value);
}

void read_reporting(const Field& parameters, Call& call) {
  const Field best_of = parameters["best_of"];
  const Field prefill = parameters["decoder_input_details"];
  const Field top_n = parameters["top_n_tokens"];
  call.best_of = best_of ? best_of.integer(1, kMaxBestOf) : 1;
  call.request.prompt_logprobs = prefill.boolean(false);
  call.details = parameters["details"].boolean(false) || call.request.prompt_logprobs;
  if (call.stream && call.best_of > 1) best_of.refuse("1 in a stream");
  if (call.stream && call.request.prompt_logprobs) prefill.refuse("false in a stream");

  const int top = top_n ? top_n.integer(0, kMaxTopLogprobs) : 0;
  if (call.stream || call.details || call.best_of > 1) call.request.sampling.top_logprobs = top;
}

const std::string& inputs_of(const Field& body) {
  const Field inputs = body["inputs"];
  if (inputs && !inputs.is_string()) inputs.refuse("a string, as only text is served");
  return inputs.string();
}

}  // namespace

std::vector<TokenSpan> read_inputs(const Field& body, const TextEngine& model) {
  const std::string_view text = inputs_of(body);
  const Field truncate = body["parameters"]["truncate"];
  const size_t kept = truncate ? truncate.integer(1) : std::numeric_limits<size_t>::max();
  if (model.tokenizer() == nullptr) {
    throw FieldError("inputs",
                     "the model has no tokenizer.json to read inputs; add the file to its folder");
  }

  const TextLimit limit = model.text_limit();
  const auto refuse = [&](size_t most, std::string_view unit) {
    throw FieldError("inputs",
                     "inputs has over {} {}, too many for a context of {} tokens; shorten it, or "
                     "set parameters.truncate",
                     most, unit, model.info().max_model_len);
  };
  if (!truncate && text.size() > limit.bytes) refuse(limit.bytes, "bytes");
  const size_t skipped = text.size() - limit.tail_of(text, *model.tokenizer()).size();
  if (!truncate && skipped > 0) refuse(limit.tokens, "tokens");

  std::vector<TokenSpan> spans =
      model.tokenizer()->encode_with_offsets(text.substr(skipped), SpecialTokens::kWith);
  if (spans.size() > kept) spans.erase(spans.begin(), spans.end() - kept);
  for (TokenSpan& span : spans) {
    span.begin += skipped;
    span.end += skipped;
  }
  return spans;
}

Call read_call(const Field& body, Endpoint endpoint, const TextEngine& model) {
  const Field parameters = body["parameters"];
  const bool root = endpoint == Endpoint::kRoot;
  Call call{.inputs = inputs_of(body),
            .stream = root ? body["stream"].boolean(false) : endpoint == Endpoint::kGenerateStream,
            .in_list = root,
            .return_full_text = parameters["return_full_text"].boolean(root)};
  if (call.inputs.empty()) body["inputs"].refuse("a text of at least one character");
  refuse_unsupported(parameters);

  Request& request = call.request;
  if (const Field id = parameters["adapter_id"]; id && !id.string().empty()) {
    request.adapter = id.string();
    if (!model.engine().has_adapter(request.adapter)) id.refuse("the name of a loaded adapter");
  }
  request.sampling = read_sampling(parameters, model.new_request().sampling.seed);
  read_reporting(parameters, call);
  for (const TokenSpan& span : read_inputs(body, model)) request.prompt.push_back(span.token);
  read_stop(parameters["stop"], *model.tokenizer(), request);

  if (const Field limit = parameters["max_new_tokens"]) {
    const int room = model.info().max_model_len - static_cast<int>(request.prompt.size());
    const int asked = limit.integer(call.stream ? 1 : 0);  // A stream has only tokens to send.
    request.max_tokens = room >= kAmpleRoomTokens ? std::min(asked, room) : asked;
  }
  if (const Field grammar = parameters["grammar"]) {
    request.constraint = model.compile(read_grammar(grammar), grammar.name());
  }
  return call;
}

}  // namespace warploom::tgi
