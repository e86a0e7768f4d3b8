#include "cli/serve.h"

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdlib>
#include <memory>

#include "base/log.h"
#include "engine/text_engine.h"
#include "server/http_server.h"
#include "server/openai/routes.h"

namespace warploom {
namespace {

struct ServeArguments {
  ModelArguments model;
  std::string host = "127.0.0.1";
  uint16_t port = 8000;
  std::string served_model_name;
};

void serve(const ServeArguments& arguments) {
  set_log_level(LogLevel::kInfo);
  // Until the server takes the signals over, there is nothing to finish.
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int) { std::_Exit(0); });
  std::signal(SIGPIPE, SIG_IGN);  // The reader of the log may leave.

  HttpServer server(arguments.host, arguments.port);
  TextEngine model(resolve(arguments.model));
  const std::string& name =
      arguments.served_model_name.empty() ? arguments.model.model : arguments.served_model_name;
  server.run(openai::routes(model, name),
             [&] { log(LogLevel::kInfo, "{} is listening on {}", name, server.url()); });
}

}  // namespace

void add_serve_command(CLI::App& app) {
  const auto arguments = std::make_shared<ServeArguments>();
  CLI::App& command = *app.add_subcommand("serve", "Serve OpenAI's API over HTTP");
  add_model_arguments(command, arguments->model);
  command.add_option("--host", arguments->host, "Address to listen on")->capture_default_str();
  command.add_option("--port", arguments->port, "Port to listen on; 0 picks a free one")
      ->check(CLI::Range(0, 65535).description(""))
      ->capture_default_str();
  command.add_option("--served-model-name", arguments->served_model_name,
                     "The name that clients ask for, instead of MODEL");
  command.callback([arguments] { serve(*arguments); });
}

}  // namespace warploom
