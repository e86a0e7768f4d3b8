#include "server/anthropic/routes.h"

#include <nlohmann/json.hpp>

#include "server/anthropic/call.h"
#include "server/error_text.h"

namespace warploom::anthropic {
namespace {

std::string_view error_type(int status) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    case 429:
      return "rate_limit_error";
    case 503:
      return "overloaded_error";
    default:
      return status < 500 ? "invalid_request_error" : "api_error";
  }
}

ErrorAnswer error_shape(const HttpError& error) {
  const Json inner = {{"type", error_type(error.status())}, {"message", message_with_field(error)}};
  return {error.status(), to_text({{"type", "error"}, {"error", inner}}), "error"};
}

// Programs written for Anthropic often have its models' names built in.
std::string adapter_for(const Field& name, const ServedModel& model) {
  return name && !name.string().starts_with("claude") ? model.adapter_for(name.string()) : "";
}

}  // namespace

std::vector<Route> routes(Service& service) {
  auto create = [&service](const std::shared_ptr<Exchange>& exchange) {
    const auto model = service.model();
    const Body json = parse_body(exchange->take_body());
    const Field body(*json);
    std::string adapter = adapter_for(body["model"], *model);
    Call call = read_call(body, model->text);
    call.request.adapter = std::move(adapter);
    answer(std::move(call), service, model, exchange);
  };
  auto count = [&service](const std::shared_ptr<Exchange>& exchange) {
    const auto model = service.model();
    const Body json = parse_body(exchange->take_body());
    const Field body(*json);
    adapter_for(body["model"], *model);
    const ChatPrompt prompt = model->text.render_chat(read_chat(body));
    exchange->respond(to_text({{"input_tokens", prompt.tokens.size()}}));
  };
  return {
      {.method = "POST",
       .path = "/v1/messages",
       .handle = create,
       .error_shape = error_shape,
       .generates = true},
      {"POST", "/v1/messages/count_tokens", count, error_shape},
  };
}

}  // namespace warploom::anthropic
