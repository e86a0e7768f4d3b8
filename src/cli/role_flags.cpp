#include "cli/role_flags.h"

#include <CLI/CLI.hpp>

#include "base/error.h"
#include "base/excerpt.h"

namespace warploom {

void add_role_flags(CLI::App& command, RoleArguments& arguments, EngineOptions& engine) {
  const TransferOptions defaults;
  const auto set_role = [&engine](const std::string& role) {
    engine.handover = role == "prefill" ? Handover::kGives : Handover::kTakes;
  };
  CLI::Option* role =
      command
          .add_option_function<std::string>("--role", set_role,
                                            "Do one half of the requests that vllm-router splits")
          ->check(CLI::IsMember({"prefill", "decode"}));
  command.add_option("--kv-port", arguments.port, "Port where a prefill server offers KV pages")
      ->check(CLI::Range(0, 65535).description(""))
      ->default_str(std::to_string(defaults.place.port));
  command.add_flag("--kv-overlap", engine.gives_early,
                   "Send each layer's KV pages while the prefill goes on");
  command
      .add_option("--kv-peers", arguments.peers,
                  "HOST:PORT of each prefill server that a decode server takes from, with commas")
      ->delimiter(',')
      ->allow_extra_args(false);
  command
      .add_option("--kv-timeout", arguments.timeout_seconds,
                  "Seconds that KV pages stay on offer, and that a decode server waits for more")
      ->default_str(fmt::format("{}", defaults.timeout_seconds))
      ->needs(role);
}

TransferOptions transfer_options(const RoleArguments& arguments, const EngineOptions& engine,
                                 const std::string& host) {
  if ((arguments.port || engine.gives_early) && engine.handover != Handover::kGives) {
    throw InputError("--kv-port and --kv-overlap are only for --role prefill");
  }
  if (arguments.peers.empty() == (engine.handover == Handover::kTakes)) {
    throw InputError("--role decode and --kv-peers need each other");
  }
  TransferOptions options;
  options.place = {host, arguments.port.value_or(options.place.port)};
  for (const std::string& text : arguments.peers) {
    const std::optional<HostAndPort> peer = HostAndPort::parse(text);
    if (!peer) {
      throw InputError("--kv-peers has '{}'; give each as HOST:PORT, with that server's --kv-port",
                       excerpt(text));
    }
    options.peers.push_back(*peer);
  }
  const double seconds = arguments.timeout_seconds.value_or(options.timeout_seconds);
  if (!(seconds > 0 && seconds <= 3600)) {
    throw InputError("--kv-timeout is {}; it must be above 0 and at most 3600", seconds);
  }
  options.timeout_seconds = seconds;
  return options;
}

}  // namespace warploom
