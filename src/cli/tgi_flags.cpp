#include "cli/tgi_flags.h"

#include <CLI/CLI.hpp>
#include <array>
#include <cctype>
#include <cstdlib>

#include "base/error.h"
#include "base/log.h"
#include "base/process.h"

namespace warploom {
namespace {

enum class Use {
  kSame,     // We have it under this name, so only its variable is new.
  kAlias,    // Of the flag `detail`.
  kList,     // Likewise, with commas between its values.
  kCache,    // It sets HF_HUB_CACHE.
  kIgnored,  // It tunes something that we lack or choose ourselves, and changes no answer.
  kRefused,  // Unless its value is `detail`.
};

struct TgiFlag {
  const char* name;
  Use use;
  const char* detail = "";
  bool is_switch = false;
};

constexpr auto kFlags = std::to_array<TgiFlag>({
    {"--model-id", Use::kAlias, "MODEL"},
    {"--hostname", Use::kAlias, "--host"},
    {"--max-total-tokens", Use::kAlias, "--max-model-len"},
    {"--max-input-length", Use::kAlias, "--max-input-tokens"},
    {"--max-batch-size", Use::kAlias, "--max-num-seqs"},
    {"--max-batch-prefill-tokens", Use::kAlias, "--max-num-batched-tokens"},
    {"--max-batch-total-tokens", Use::kAlias, "--kv-cache-tokens"},
    {"--cuda-memory-fraction", Use::kAlias, "--gpu-memory-utilization"},
    {"--cors-allow-origin", Use::kAlias, "--allowed-origins"},
    {"--graceful-termination-timeout", Use::kAlias, "--shutdown-timeout"},
    {"--num-shard", Use::kAlias, "--tensor-parallel-size"},
    {"--quantize", Use::kAlias, "--quantization"},
    {"--lora-adapters", Use::kList, "--lora-modules"},
    {"--revision", Use::kSame},
    {"--port", Use::kSame},
    {"--dtype", Use::kSame},
    {"--kv-cache-dtype", Use::kSame},
    {"--api-key", Use::kSame},
    {"--max-input-tokens", Use::kSame},
    {"--max-concurrent-requests", Use::kSame},
    {"--payload-limit", Use::kSame},
    {"--huggingface-hub-cache", Use::kCache},
    {"--weights-cache-override", Use::kCache},
    {"--speculate", Use::kSame},
    {"--validation-workers", Use::kIgnored},
    {"--max-best-of", Use::kIgnored},
    {"--max-stop-sequences", Use::kIgnored},
    {"--max-top-n-tokens", Use::kIgnored},
    {"--max-client-batch-size", Use::kIgnored},
    {"--waiting-served-ratio", Use::kIgnored},
    {"--max-waiting-tokens", Use::kIgnored},
    {"--cuda-graphs", Use::kIgnored},
    {"--prometheus-port", Use::kIgnored},
    {"--sharded", Use::kIgnored},
    {"--shard-uds-path", Use::kIgnored},
    {"--master-addr", Use::kIgnored},
    {"--master-port", Use::kIgnored},
    {"--otlp-service-name", Use::kIgnored},
    {"--usage-stats", Use::kIgnored},
    {"--trust-remote-code", Use::kIgnored, "", true},
    {"--disable-custom-kernels", Use::kIgnored, "", true},
    {"--enable-prefill-logprobs", Use::kIgnored, "", true},
    {"--json-output", Use::kIgnored, "", true},
    {"--rope-scaling", Use::kRefused},
    {"--rope-factor", Use::kRefused},
    {"--tokenizer-config-path", Use::kRefused},
    {"--otlp-endpoint", Use::kRefused},
    {"--watermark-gamma", Use::kRefused},
    {"--watermark-delta", Use::kRefused},
    {"--disable-grammar-support", Use::kRefused, "false", true},
    {"--ngrok", Use::kRefused, "false", true},
});

std::string variable_of(const TgiFlag& flag) {
  std::string name = std::string(flag.name).substr(2);
  for (char& c : name) c = c == '-' ? '_' : static_cast<char>(std::toupper(c));
  return name;
}

std::string read_variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value != nullptr ? value : "";
}

// `source` is the flag's name or its variable's.
void apply(CLI::App& serve, const TgiFlag& flag, const std::string& source,
           const std::vector<std::string>& values) {
  const std::string& value = values.back();
  if (flag.use == Use::kIgnored) return log(LogLevel::kInfo, "{} has no effect here", source);
  if (flag.use == Use::kCache) return set_environment_variable("HF_HUB_CACHE", value);
  if (flag.use == Use::kRefused) {
    if (value == flag.detail) return;
    throw InputError("Warploom cannot honour {} '{}'; leave it out", source, value);
  }
  const char* name = flag.use == Use::kSame ? flag.name : flag.detail;
  CLI::Option& ours = *serve.get_option(name);
  const bool by_flag = source == flag.name;
  if (ours.count() > 0) {
    if (by_flag) throw InputError("{} and {} are the same setting; give one", source, name);
    return;
  }
  try {
    if (flag.use == Use::kList) ours.delimiter(',');
    ours.add_result(values)->run_callback();
  } catch (const CLI::ParseError& error) {
    throw InputError("{}: {}", source, error.what());
  }
  if (!by_flag) log(LogLevel::kInfo, "{} comes from the variable {}", name, source);
}

}  // namespace

void add_tgi_flags(CLI::App& serve) {
  for (const TgiFlag& flag : kFlags) {
    if (flag.use == Use::kSame) continue;
    CLI::Option* option = flag.is_switch ? serve.add_flag(flag.name) : serve.add_option(flag.name);
    option->take_all()->group("");
  }
}

bool apply_tgi_flags(CLI::App& serve) {
  const bool as_tgi = serve.count("MODEL") == 0 &&
                      (serve.count("--model-id") > 0 || !read_variable("MODEL_ID").empty());
  for (const TgiFlag& flag : kFlags) {
    const CLI::Option& option = *serve.get_option(flag.name);
    if (flag.use != Use::kSame && option.count() > 0) {
      apply(serve, flag, flag.name, option.results());
    }
  }
  for (const TgiFlag& flag : kFlags) {
    const std::string variable = variable_of(flag);
    const std::string value = read_variable(variable);
    // Shells and containers set HOSTNAME by themselves, and it would open the server to the
    // network.
    if (!as_tgi || value.empty() || variable == "HOSTNAME" || serve.count(flag.name) > 0) continue;
    apply(serve, flag, variable, {value});
  }
  return as_tgi;
}

}  // namespace warploom
