#include "server/openai/routes.h"

#include <ctime>
#include <nlohmann/json.hpp>

#include "server/openai/job.h"

namespace warploom::openai {
namespace {

std::string error_json(const HttpError& error) {
  const bool unknown_model = error.status() == 404 && error.field() == "model";
  return to_text({{"error",
                   {{"message", error.what()},
                    {"type", error.status() < 500 ? "invalid_request_error" : "server_error"},
                    {"param", error.field().empty() ? Json() : Json(error.field())},
                    {"code", unknown_model ? Json("model_not_found") : Json()}}}});
}

void check_health(TextEngine& model) {
  if (const auto failure = model.engine().failure()) {
    throw HttpError(503, "", "the engine has stopped: {}; restart the server", *failure);
  }
}

Route job_route(std::string path, Job (*read)(const Field&, const TextEngine&), TextEngine& model,
                const std::string& name) {
  auto handle = [read, &model, name](const std::shared_ptr<Exchange>& exchange) {
    check_health(model);
    const Json json = parse_body(exchange->take_body());
    const Field body(json);
    if (const Field asked = body["model"]; asked && asked.string() != name) {
      throw HttpError(404, "model", "the model '{:.200}' is not served here; ask for '{}'",
                      asked.string(), name);
    }
    answer(read(body, model), model, name, exchange);
  };
  return {"POST", std::move(path), std::move(handle), error_json};
}

}  // namespace

std::vector<Route> routes(TextEngine& model, const std::string& name) {
  const Json card = {{"id", name},
                     {"object", "model"},
                     {"created", std::time(nullptr)},
                     {"owned_by", "warploom"},
                     {"max_model_len", model.info().max_model_len}};
  auto list_models = [list = to_text({{"object", "list"}, {"data", Json::array({card})}})](
                         const std::shared_ptr<Exchange>& exchange) { exchange->respond(list); };
  auto health = [&model](const std::shared_ptr<Exchange>& exchange) {
    check_health(model);
    exchange->respond(R"({"status":"ok"})");
  };
  return {
      job_route("/v1/chat/completions", read_chat, model, name),
      job_route("/v1/completions", read_completion, model, name),
      {"GET", "/v1/models", std::move(list_models), error_json, /*instant=*/true},
      {"GET", "/health", std::move(health), error_json, /*instant=*/true},
  };
}

}  // namespace warploom::openai
