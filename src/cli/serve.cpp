#include "cli/serve.h"

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdlib>
#include <memory>
#include <sstream>

#include "base/excerpt.h"
#include "base/log.h"
#include "base/process.h"
#include "cli/role_flags.h"
#include "cli/tgi_flags.h"
#include "server/all_routes.h"
#include "server/http_server.h"
#include "server/router.h"

namespace warploom {
namespace {

constexpr int kDefaultQueuedRequests = 4096;

struct ServeArguments {
  ModelArguments model;
  std::string served_model_name;
  HttpOptions http;
  ServiceOptions service{.max_queued_requests = kDefaultQueuedRequests};
  AccessPolicy access;
  RoleArguments role;
  bool exit_with_parent = false;
};

// Each value is an origin, a list with commas as TGI takes it, or a JSON list as vLLM does.
std::vector<std::string> split_origins(const std::vector<std::string>& values) {
  std::vector<std::string> origins;
  for (const std::string& value : values) {
    const bool json = value.starts_with('[') && value.ends_with(']');
    std::istringstream list(json ? value.substr(1, value.size() - 2) : value);
    for (std::string origin; std::getline(list, origin, ',');) {
      std::erase_if(origin, [](char c) { return c == '"' || c == ' '; });
      if (origin.ends_with('/') && !origin.ends_with("://")) origin.pop_back();
      if (origin != "*" && origin != "null" && origin.find("://") == std::string::npos) {
        throw InputError("--allowed-origins has '{}'; give * or one like https://example.com",
                         origin);
      }
      origins.push_back(origin);
    }
  }
  return origins;
}

AccessPolicy complete(AccessPolicy policy) {
  policy.allowed_origins = split_origins(policy.allowed_origins);
  for (const char* name : {"WARPLOOM_API_KEY", "VLLM_API_KEY"}) {
    const char* key = std::getenv(name);
    if (!policy.api_keys.empty() || key == nullptr || *key == '\0') continue;
    log(LogLevel::kInfo, "--api-key comes from the variable {}", name);
    policy.api_keys.emplace_back(key);
  }
  for (const std::string& key : policy.api_keys) {
    if (key.empty() || key.find_first_of(" \t\r\n") != std::string::npos) {
      throw InputError("--api-key is empty or holds white space; repeat the flag for several keys");
    }
  }
  return policy;
}

void serve(const ServeArguments& arguments, bool as_tgi) {
  // Until the server takes the signals over, there is nothing to finish.
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int) { std::_Exit(0); });
  survive_broken_pipes();  // The reader of the log may leave.
  if (arguments.exit_with_parent) interrupt_when_parent_ends();

  const AccessPolicy access = complete(arguments.access);
  const EngineOptions& engine = arguments.model.engine;
  const bool has_role = engine.handover != Handover::kNone;
  if ((has_role || engine.launch.processes > 1) &&
      (arguments.model.model.empty() || access.enable_admin)) {
    throw InputError("{} the model cannot change; give MODEL, without --enable-admin",
                     has_role ? "with --role" : "under mpirun");
  }
  const TransferOptions transfer = transfer_options(arguments.role, engine, arguments.http.host);
  HttpServer server(arguments.http);
  if (!server.is_local() && access.api_keys.empty()) {
    log(LogLevel::kWarning, "without --api-key, anyone who reaches {} can use it", server.url());
  }

  Service service(arguments.service);
  const std::string& id = arguments.model.model;
  const std::string& given_name = arguments.served_model_name;
  const std::string& name = given_name.empty() ? id : given_name;
  if (!id.empty()) {
    service.load({.engine = resolve(arguments.model),
                  .id = id,
                  .name = name,
                  .any_name = as_tgi,
                  .transfer = transfer});
    if (engine.handover == Handover::kGives) {
      log(LogLevel::kInfo, "KV pages are offered at {}", service.model()->transfer->place().text());
    }
  } else if (!access.enable_admin) {
    log(LogLevel::kWarning, "there is no MODEL, and none can be loaded without --enable-admin");
  }

  const ModelSource defaults{.engine = engine, .name = given_name};
  const Router router(all_routes(service, defaults, [&server] { server.stop(); }), access, service);
  const bool clean = server.run(router, [&] {
    log(LogLevel::kInfo, "{} is listening on {}", id.empty() ? "Warploom" : name, server.url());
  });
  if (!clean) std::_Exit(0);
}

CLI::Validator at_least(double least) { return CLI::Range(least, 1e9).description(""); }

void add_limit_flags(CLI::App& command, ServeArguments& arguments) {
  ServiceOptions& service = arguments.service;
  command
      .add_option("--max-queued-requests", service.max_queued_requests,
                  "Most sequences beyond --max-num-seqs; later requests get a 429")
      ->check(at_least(0))
      ->default_str(std::to_string(kDefaultQueuedRequests));
  command
      .add_option("--max-concurrent-requests", service.max_concurrent_requests,
                  "Most sequences that run or wait; later requests get a 429")
      ->check(at_least(1));
  command.add_option("--max-input-tokens", service.max_input_tokens, "Most tokens in a prompt")
      ->check(at_least(1));
  command.add_option("--payload-limit", arguments.http.max_body_bytes, "Most bytes in a body")
      ->check(at_least(1))
      ->capture_default_str();
  command
      .add_option("--stall-timeout", service.stall_seconds,
                  "Seconds without a finished step after which /health fails")
      ->check(at_least(0))
      ->capture_default_str();
  command
      .add_option("--shutdown-timeout", arguments.http.grace_seconds,
                  "Seconds that running requests have after SIGTERM")
      ->check(at_least(0))
      ->capture_default_str();
}

// The lists take one value for each flag, or they would swallow a MODEL that follows.
void add_access_flags(CLI::App& command, AccessPolicy& access) {
  command.add_option("--api-key", access.api_keys, "A key that clients must send; may be repeated")
      ->allow_extra_args(false);
  command
      .add_option("--allowed-origins", access.allowed_origins,
                  "Origins of web pages that may call the server, with commas, or *")
      ->allow_extra_args(false);
  command.add_flag("--enable-admin", access.enable_admin,
                   "Switch on the routes that change the model, let it sleep and stop the server");
}

NamedAdapter parse_adapter(std::string_view name_equals_folder) {
  const size_t equals = name_equals_folder.find('=');
  if (equals == std::string_view::npos) {
    throw InputError("--lora-modules has '{}'; give each adapter as NAME=FOLDER",
                     excerpt(name_equals_folder));
  }
  return {std::string(name_equals_folder.substr(0, equals)), name_equals_folder.substr(equals + 1)};
}

void add_upkeep_flags(CLI::App& command, EngineOptions& engine) {
  add_reserve_flags(command, engine);
  command.add_option("--idle-sleep", engine.idle_sleep,
                     "Seconds without a request until it sleeps; the next one wakes it");
  const auto read = [&engine](const std::vector<std::string>& modules) {
    std::ranges::transform(modules, std::back_inserter(engine.lora_modules), parse_adapter);
  };
  command.add_option_function<std::vector<std::string>>("--lora-modules", read,
                                                        "LoRA adapters, each as NAME=FOLDER");
}

}  // namespace

void add_serve_command(CLI::App& app) {
  const auto arguments = std::make_shared<ServeArguments>();
  CLI::App& command =
      *app.add_subcommand("serve", "Serve the APIs of OpenAI, Anthropic, TGI and Nitro over HTTP");
  add_model_arguments(command, arguments->model);
  command.get_option("MODEL")->required(false);
  command.add_option("--host", arguments->http.host, "Address to listen on")->capture_default_str();
  command.add_option("-p,--port", arguments->http.port, "Port to listen on; 0 picks a free one")
      ->check(CLI::Range(0, 65535).description(""))
      ->capture_default_str();
  command.add_option("--served-model-name", arguments->served_model_name,
                     "The name that clients ask for, instead of MODEL");
  command.add_flag("--exit-with-parent", arguments->exit_with_parent,
                   "Stop when the process that started this one ends");
  add_access_flags(command, arguments->access);
  add_limit_flags(command, *arguments);
  add_role_flags(command, arguments->role, arguments->model.engine);
  add_upkeep_flags(command, arguments->model.engine);
  add_tgi_flags(command);
  command.footer("The flags of TGI's launcher are accepted too.");
  command.callback([arguments, &command] {
    set_log_level(LogLevel::kInfo);
    const bool as_tgi = apply_tgi_flags(command);
    if (!ran_as_follower(arguments->model)) serve(*arguments, as_tgi);
  });
}

}  // namespace warploom
