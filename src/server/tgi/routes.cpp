#include "server/tgi/routes.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "server/error_text.h"
#include "server/openai/chat_body.h"
#include "server/openai/routes.h"
#include "server/openai/shared_fields.h"
#include "server/tgi/call.h"

namespace warploom::tgi {
namespace {

ErrorAnswer error_answer(int status, std::string_view type, const std::string& message) {
  return {status, to_text({{"error", message}, {"error_type", type}})};
}

// Clients choose their exception by the type.
ErrorAnswer error_shape(const HttpError& error) {
  const std::string message = message_with_field(error);
  switch (error.status()) {
    case 400:
      return error_answer(422, "validation", "Input validation error: " + message);
    case 413:
      return error_answer(413, "validation", message);
    case 429:
      return error_answer(429, "overloaded", "Model is overloaded: " + message);
    case 500:
      return error_answer(424, "generation", message);
    case 503:
      return error_answer(503, "healthcheck", message);
    default:
      return error_answer(error.status(), "request", message);
  }
}

Json spans_json(const std::vector<TokenSpan>& spans, std::string_view text) {
  Json list = Json::array();
  for (const auto& [token, begin, end] : spans) {
    list.push_back({{"id", token},
                    {"text", text.substr(begin, end - begin)},
                    {"start", begin},
                    {"stop", end}});
  }
  return list;
}

Json tokenize(const Field& body, const TextEngine& model) {
  const std::vector<TokenSpan> spans = read_inputs(body, model);  // First, for its refusals.
  return spans_json(spans, body["inputs"].string());
}

Json chat_tokenize(const Field& body, const TextEngine& model) {
  const std::string text = model.render_chat(openai::read_chat(body)).text;
  const auto spans = model.tokenizer()->encode_with_offsets(text, SpecialTokens::kWithout);
  return {{"tokenize_response", spans_json(spans, text)}, {"templated_text", text}};
}

Json info(const ServedModel& model, const ServiceOptions& options) {
  const EngineInfo& engine = model.text.info();
  // The Hub's cache names a snapshot's folder after its commit.
  const std::filesystem::path& folder = model.source.engine.folder;
  const bool snapshot = folder.parent_path().filename() == "snapshots";
  return {
      {"model_id", model.source.name},
      {"model_sha", snapshot ? Json(folder.filename().string()) : Json()},
      {"model_pipeline_tag", "text-generation"},
      {"model_dtype", name_of(engine.dtype)},
      {"quantization", name_of(engine.quantization)},
      {"kv_cache_dtype", name_of(engine.cache_dtype)},
      {"max_concurrent_requests", options.max_concurrent_requests.value_or(engine.max_num_seqs)},
      {"max_best_of", kMaxBestOf},
      {"max_stop_sequences", kMaxStopStrings},
      {"max_input_tokens", options.max_input_tokens.value_or(engine.max_model_len - 1)},
      {"max_total_tokens", engine.max_model_len},
      {"validation_workers", nullptr},
      {"max_client_batch_size", openai::kMaxChoices},
      {"router", "warploom"},
      {"version", WARPLOOM_VERSION},
      {"sha", nullptr},
      {"docker_label", nullptr}};
}

Route generate_route(std::string path, Endpoint endpoint, Service& service) {
  auto handle = [&service, endpoint](const std::shared_ptr<Exchange>& exchange) {
    const auto model = service.model();
    const Body json = parse_body(exchange->take_body());
    answer(read_call(Field(*json), endpoint, model->text), service, model, exchange);
  };
  return {.method = "POST",
          .path = std::move(path),
          .handle = handle,
          .error_shape = error_shape,
          .generates = true};
}

Route tokenize_route(std::string path, Json (*reply)(const Field&, const TextEngine&),
                     Service& service) {
  auto handle = [&service, reply](const std::shared_ptr<Exchange>& exchange) {
    const auto model = service.model();
    const Body json = parse_body(exchange->take_body());
    exchange->respond(to_text(reply(Field(*json), model->text)));
  };
  return {"POST", std::move(path), handle, error_shape};
}

Route info_route(Service& service) {
  auto handle = [&service](const std::shared_ptr<Exchange>& exchange) {
    exchange->respond(to_text(info(*service.model(), service.options())));
  };
  return {.method = "GET",
          .path = "/info",
          .handle = handle,
          .error_shape = error_shape,
          .instant = true,
          .access = Access::kOpen};
}

}  // namespace

std::vector<Route> routes(Service& service) {
  std::vector<Route> all = {
      generate_route("/generate", Endpoint::kGenerate, service),
      generate_route("/generate_stream", Endpoint::kGenerateStream, service),
      generate_route("/", Endpoint::kRoot, service),
      generate_route("/invocations", Endpoint::kRoot, service),
      info_route(service),
      tokenize_route("/chat_tokenize", chat_tokenize, service),
      tokenize_route("/tokenize", tokenize, service),
  };
  all.back().if_body_has = "inputs";

  // SageMaker forwards one path only, so it takes OpenAI's two bodies as well.
  for (Route& route : openai::routes(service)) {
    const bool chat = route.path == "/v1/chat/completions";
    if (!chat && route.path != "/v1/completions") continue;
    route.path = "/invocations";
    route.if_body_has = chat ? "messages" : "prompt";
    all.push_back(std::move(route));
  }
  return all;
}

}  // namespace warploom::tgi
