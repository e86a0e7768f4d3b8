#pragma once

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace warploom {

// `warploom bench step`, `throughput` and `serve`.
void add_bench_command(CLI::App& app);

}  // namespace warploom
