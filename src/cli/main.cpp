#include <CLI/CLI.hpp>
#include <exception>
#include <iostream>

#include "base/os.h"
#include "base/process.h"
#include "base/reason.h"
#include "cli/batch.h"
#include "cli/bench.h"
#include "cli/inspect.h"
#include "cli/quantize.h"
#include "cli/run.h"
#include "cli/serve.h"

namespace {

constexpr int kUsageStatus = 2;

// The chosen subcommand runs inside parse().
int parse_and_run(int argc, char** argv) {
  CLI::App app("Warploom runs large language models.", "warploom");
  app.set_version_flag("--version", "warploom " WARPLOOM_VERSION);
  app.allow_windows_style_options(false);  // A path or a prompt may start with a slash.
  app.require_subcommand(0, 1);
  warploom::add_run_command(app);
  warploom::add_serve_command(app);
  warploom::add_batch_command(app);
  warploom::add_bench_command(app);
  warploom::add_inspect_command(app);
  warploom::add_quantize_command(app);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help_or_version) {
    return app.exit(help_or_version);
  } catch (const CLI::RuntimeError& status) {
    return status.get_exit_code();
  } catch (const CLI::ParseError& error) {
    std::cerr << "error: " << error.what() << "; see --help\n";
    return kUsageStatus;
  }
  if (!app.get_subcommands().empty()) return 0;
  std::cerr << app.help();
  return kUsageStatus;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    warploom::prepare_process();
    warploom::survive_lost_pages();
    return parse_and_run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "error: " << warploom::reason_of(error) << '\n';
    return 1;
  }
}
