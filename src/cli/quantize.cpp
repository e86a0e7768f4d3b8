#include "cli/quantize.h"

#include <CLI/CLI.hpp>
#include <csignal>
#include <memory>

#include "base/log.h"
#include "base/os.h"
#include "base/process.h"
#include "engine/option_names.h"
#include "models/quantize.h"

namespace warploom {
namespace {

struct QuantizeArguments {
  ModelArguments model;
  std::string quantization;
  std::string output;
  int threads = usable_cores();
  int shard_megabytes = 4000;
};

volatile std::sig_atomic_t quantize_signal = 0;  // All that a handler can reach.

void quantize(const QuantizeArguments& arguments) {
  set_log_level(LogLevel::kInfo);
  check_quantize_output(arguments.output);
  const std::filesystem::path folder = resolve(arguments.model).folder;
  // So that the partial folder is removed.
  for (const int signal : stop_signals()) {
    const auto before = std::signal(signal, [](int number) { quantize_signal = number; });
    if (before == SIG_IGN) std::signal(signal, SIG_IGN);  // As under nohup.
  }
  size_t written = 0;
  const auto progress = [&](size_t done, size_t total) {
    if (quantize_signal != 0) throw Error("interrupted; nothing was written");
    if (10 * done / total > 10 * written / total && done < total) {
      log(LogLevel::kInfo, "{}% written", 100 * done / total);
    }
    written = done;
  };
  quantize_model(folder, arguments.output,
                 {quantization_names().values.at(arguments.quantization), arguments.threads,
                  size_t{1'000'000} * arguments.shard_megabytes, progress});
  log(LogLevel::kInfo, "wrote {} with {:.1f} MB of weights", arguments.output,
      static_cast<double>(written) / 1e6);
}

}  // namespace

void add_quantize_command(CLI::App& app) {
  const auto arguments = std::make_shared<QuantizeArguments>();
  CLI::App& command =
      *app.add_subcommand("quantize", "Write a model as a compressed-tensors checkpoint");
  add_model_name(command, arguments->model);
  command.add_option("--quantization", arguments->quantization, "What the layers' weights become")
      ->required()
      ->check(CLI::IsMember({"fp8", "int8", "int4"}));
  command.add_option("-o,--output", arguments->output, "A folder that does not exist yet")
      ->required();
  command.add_option("--threads", arguments->threads, "CPU threads")->check(CLI::Range(1, 1024));
  command.add_option("--max-shard-mb", arguments->shard_megabytes, "Size of a file of weights")
      ->capture_default_str()
      ->check(CLI::Range(1, 1'000'000));
  command.callback([arguments] { quantize(*arguments); });
}

}  // namespace warploom
