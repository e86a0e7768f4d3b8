#include "server/openai/routes.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "server/openai/call.h"
#include "server/openai/json_text.h"

namespace warploom::openai {
namespace {

constexpr std::string_view kModelPath = "/v1/models/";

std::string_view error_type(int status) {
  if (status == 401) return "authentication_error";
  if (status == 403) return "permission_error";
  if (status == 429) return "rate_limit_error";
  return status < 500 ? "invalid_request_error" : "server_error";
}

// The codes that clients act on.
JsonText error_code(const HttpError& error) {
  if (error.status() == 401) return "invalid_api_key";
  if (error.status() == 404 && error.field() == "model") return "model_not_found";
  if (error.status() == 429) return "rate_limit_exceeded";
  if (std::string_view(error.what()).find("maximum context length") != std::string_view::npos) {
    return "context_length_exceeded";
  }
  return {};
}

JsonText error_json(const HttpError& error) {
  return JsonText::object({{"message", error.what()},
                           {"type", error_type(error.status())},
                           {"param", error.field().empty() ? JsonText() : error.field()},
                           {"code", error_code(error)}});
}

ErrorAnswer error_answer(const HttpError& error) {
  return {error.status(), JsonText::object({{"error", error_json(error)}}).text()};
}

// Every event of a response has a type and a name.
ErrorAnswer response_error_answer(const HttpError& error) {
  return {error.status(),
          JsonText::object({{"type", "error"}, {"error", error_json(error)}}).text(), "error"};
}

JsonText model_card(const ServedModel& model, const NamedAdapter* adapter = nullptr) {
  const ModelSource& source = model.source;
  return JsonText::object({{"id", adapter != nullptr ? adapter->name : source.name},
                           {"object", "model"},
                           {"created", model.created},
                           {"owned_by", "warploom"},
                           {"root", adapter != nullptr ? adapter->folder.string() : source.id},
                           {"parent", adapter != nullptr ? JsonText(source.name) : JsonText()},
                           {"max_model_len", model.text.info().max_model_len}});
}

Route post(Service& service, std::string path, void (*handler)(const Call&), bool generates,
           ErrorShape error_shape = error_answer) {
  auto handle = [&service, handler](const std::shared_ptr<Exchange>& exchange) {
    const std::shared_ptr<ServedModel> model = service.model();
    const Body json = parse_body(exchange->take_body());
    const Field body(*json);
    const Field asked = body["model"];
    handler({service, exchange, model, body, asked ? model->adapter_for(asked.string()) : ""});
  };
  return {.method = "POST",
          .path = std::move(path),
          .handle = std::move(handle),
          .error_shape = error_shape,
          .generates = generates};
}

}  // namespace

std::vector<Route> routes(Service& service) {
  auto list_models = [&service](const std::shared_ptr<Exchange>& exchange) {
    JsonText cards = JsonText::list();
    if (const auto model = service.find_model()) {
      cards.push(model_card(*model));
      for (const NamedAdapter& adapter : model->text.engine().adapters()) {
        cards.push(model_card(*model, &adapter));
      }
    }
    exchange->respond(JsonText::object({{"object", "list"}, {"data", cards}}).text());
  };
  auto show_model = [&service](const std::shared_ptr<Exchange>& exchange) {
    const auto model = service.find_model();
    if (!model) throw HttpError(404, "model", "no model is loaded");
    const std::string name =
        model->adapter_for(percent_decoded(exchange->request().path.substr(kModelPath.size())));
    const std::vector<NamedAdapter> adapters = model->text.engine().adapters();
    const auto found = std::ranges::find(adapters, name, &NamedAdapter::name);
    exchange->respond(model_card(*model, found == adapters.end() ? nullptr : &*found).text());
  };
  return {
      post(service, "/v1/chat/completions", handle_chat, /*generates=*/true),
      post(service, "/v1/completions", handle_completion, /*generates=*/true),
      post(service, "/v1/responses", handle_response, /*generates=*/true, response_error_answer),
      post(service, "/tokenize", handle_tokenize, /*generates=*/false),
      post(service, "/detokenize", handle_detokenize, /*generates=*/false),
      {"GET", "/v1/models", std::move(list_models), error_answer, /*instant=*/true},
      {"GET", fmt::format("{}*", kModelPath), std::move(show_model), error_answer,
       /*instant=*/true},
  };
}

}  // namespace warploom::openai
