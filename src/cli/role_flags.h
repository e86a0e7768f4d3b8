// The flags that make a server a prefill or a decode server.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/options.h"
#include "transfer/transfer.h"

namespace warploom {

struct RoleArguments {
  std::optional<int> port;
  std::vector<std::string> peers;
  std::optional<double> timeout_seconds;
};

void add_role_flags(CLI::App& command, RoleArguments& arguments, EngineOptions& engine);

// `host` is that of the HTTP server. Throws InputError for flags that do not suit the role.
TransferOptions transfer_options(const RoleArguments& arguments, const EngineOptions& engine,
                                 const std::string& host);

}  // namespace warploom
