#include "server/nitro/routes.h"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "engine/model_folders.h"
#include "models/model.h"
#include "server/json.h"

namespace warploom::nitro {
namespace {

using Handler = decltype(Route::handle);

std::string message_json(std::string_view message) { return to_text({{"message", message}}); }

ErrorAnswer error_answer(const HttpError& error) {
  return {error.status(), message_json(error.what())};
}

void refuse_tensorrt_engine(const std::filesystem::path& folder) {
  bool engine = false;
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    if (file.path().extension() == ".safetensors") return;
    engine = engine || file.path().extension() == ".engine";
  }
  if (engine) {
    throw InputError(
        "{} holds a compiled TensorRT engine; give the Hugging Face checkpoint that it was built "
        "from, as a folder or an id",
        folder.string());
  }
}

// The checkpoint is checked here, so that a mistake does not interrupt the current model.
ModelSource read_source(const Field& body, ModelSource source) {
  const Field path = body[body["model_path"] ? "model_path" : "engine_path"];
  source.id = path.string();
  if (source.name.empty()) source.name = body["model"] ? body["model"].string() : source.id;
  source.any_name = source.from_nitro = true;
  EngineOptions& engine = source.engine;
  int max_positions = 0;
  try {
    engine = with_folders(engine, source.id);
    refuse_tensorrt_engine(engine.folder);
    max_positions = Model(engine.folder, engine.random_weights).info().max_positions;
  } catch (const InputError& error) {
    throw FieldError(path.name(), "{}: {}", path.name(), error.what());
  }
  if (const Field length = body["ctx_len"]) {
    engine.max_model_len = std::min(length.integer(1), max_positions);
  }
  return source;
}

std::string status_json(const ServedModel* model) {
  Json status = {{"model_loaded", model != nullptr}};
  if (model != nullptr) {
    status["model_data"] = {{"model", model->source.name},
                            {"ctx_len", model->text.info().max_model_len}};
  }
  return to_text(status);
}

// Nitro streams every answer, so its clients need not ask. OpenAI's SDKs leave `stream` out to get
// one JSON object, and say so in Accept.
void add_nitro_defaults(Exchange& exchange) {
  const Body parsed = parse_body(exchange.request().body);
  Json& body = *parsed;
  const Json defaults = {{"stream", exchange.request().header("accept") != kJsonType},
                         {"temperature", 0},
                         {"top_p", 0.95}};
  for (const auto& [name, value] : defaults.items()) {
    if (body[name].is_null()) body[name] = value;
  }
  exchange.replace_body(to_text(body));
}

}  // namespace

std::vector<Route> routes(Service& service, const ModelSource& defaults,
                          const std::function<void()>& stop) {
  const Handler load = [&service, defaults](const std::shared_ptr<Exchange>& exchange) {
    const Body body = parse_body(exchange->take_body());
    service.load(read_source(Field(*body), defaults));
    exchange->respond(message_json("Model loaded successfully"));
  };
  const Handler unload = [&service](const std::shared_ptr<Exchange>& exchange) {
    exchange->respond(
        message_json(service.unload() ? "Model unloaded successfully" : "No model loaded"));
  };
  const Handler status = [&service](const std::shared_ptr<Exchange>& exchange) {
    exchange->respond(status_json(service.find_model().get()));
  };
  const Handler destroy = [stop](const std::shared_ptr<Exchange>& exchange) {
    exchange->respond(message_json("The server is shutting down"));
    stop();
  };
  const Handler alive = [](const std::shared_ptr<Exchange>& exchange) {
    exchange->respond_with(200, "text/plain", "Nitro is alive!!!");
  };

  std::vector<Route> all;
  const auto add = [&all](const char* method, std::string path, const Handler& handle, bool instant,
                          Access access) {
    all.push_back({.method = method,
                   .path = std::move(path),
                   .handle = handle,
                   .error_shape = error_answer,
                   .instant = instant,
                   .access = access});
  };
  for (const std::string folder : {"/inferences/tensorrtllm", "/inferences/tensorrt-llm"}) {
    add("POST", folder + "/loadmodel", load, /*instant=*/false, Access::kAdmin);
    add("POST", folder + "/unloadmodel", unload, /*instant=*/false, Access::kAdmin);
    add("GET", folder + "/modelstatus", status, /*instant=*/true, Access::kApiKey);
    add("POST", folder + "/modelstatus", status, /*instant=*/true, Access::kApiKey);
  }
  for (const char* path : {"/processmanager/destroy", "/inferences/processmanager/destroy"}) {
    add("DELETE", path, destroy, /*instant=*/true, Access::kAdmin);
  }
  add("GET", "/healthz", alive, /*instant=*/true, Access::kOpen);
  return all;
}

void adapt_chat(std::vector<Route>& openai_routes, Service& service) {
  for (Route& route : openai_routes) {
    if (route.path != "/v1/chat/completions") continue;
    route.handle = [&service, chat = route.handle](const std::shared_ptr<Exchange>& exchange) {
      if (service.model()->source.from_nitro) add_nitro_defaults(*exchange);
      chat(exchange);
    };
  }
}

}  // namespace warploom::nitro
