#pragma once

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace warploom {

// `warploom bench step` and `warploom bench throughput`.
void add_bench_command(CLI::App& app);

}  // namespace warploom
