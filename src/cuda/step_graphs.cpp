#include "cuda/step_graphs.h"

#include <algorithm>
#include <bit>

#include "base/error.h"

namespace warploom::cuda {
namespace {

constexpr int kFewestMixedRows = 32;  // Steps with prefill are too rare for a finer ladder.

int next_graph_rows(int rows) {
  if (rows < kRowTile) return std::max(8, 2 * rows);
  return rows + (rows < 1024 ? kRowTile : static_cast<int>(std::bit_floor(unsigned(rows)) / 2));
}

}  // namespace

StepGraphs::StepGraphs(Stream& stream, const BackendOptions& options,
                       const std::function<void(GraphShape)>& forward) {
  // Replicas that share experts need graphs of the same rows, whatever the kinds of their steps.
  const bool in_step = options.peers.replicas() > 1;
  const int all_rows = options.limits.rows;
  const auto capture_ladder = [&](bool decodes_alone, int first_rows, int most_rows) {
    for (int rows = first_rows;; rows = next_graph_rows(rows)) {
      const GraphShape shape{decodes_alone, std::min(rows, in_step ? all_rows : most_rows)};
      graphs_[shape] = stream.capture([&] { forward(shape); });
      if (rows >= most_rows) return;
    }
  };
  capture_ladder(false, in_step ? 1 : kFewestMixedRows, all_rows);
  capture_ladder(true, 1, std::min(all_rows, options.limits.slots));
}

const Graph& StepGraphs::fitting(GraphShape step) const {
  for (const bool decodes_alone : {step.decodes_alone, false}) {
    const auto graph = graphs_.lower_bound({decodes_alone, step.rows});
    if (graph != graphs_.end() && graph->first.decodes_alone == decodes_alone) return graph->second;
  }
  throw Error("a step of {} rows is too large", step.rows);
}

}  // namespace warploom::cuda
