#include "delta.h"

#include "attention.h"
#include "checkpoint/noise.h"
#include "cuda/delta_rules.h"
#include "cuda/step_queue.h"
#include "cuda/weights.h"
#include "timing.h"

namespace warploom::cuda {

DeltaTime time_delta_rule(const DeltaCase& test) {
  constexpr DeltaShape kShape{16, 32, 128, 128, 4};
  const DType dtype = bench_dtype();
  const int layers = std::max(4, 48 / test.sequences);  // Their states exceed the L2 cache.
  const int length = kPageTokens + test.rows;
  const int rows = test.sequences * test.rows;

  Step step;
  for (StateId state = 0; state < test.sequences; ++state) {
    add_sequence(step, length, test.rows, static_cast<int>(step.pages.size()));
    step.sequences.back().prompt_rows = test.prompt ? test.rows : 0;
    step.states.push_back({state, {state, test.rows}});
  }
  BackendOptions options{.dtype = dtype, .limits = {test.sequences, rows, test.sequences, length}};
  options.cache.recurrent_layers = layers;
  options.cache.delta = kShape;

  Region memory;
  WeightLoader loader(dtype, 16, memory, memory);
  const auto noise = [&](std::string_view name, int cols) {
    return Matrix{loader.load({noise_matrix(name, rows, cols)}).weight, dtype, rows, cols, cols};
  };
  const int values = kShape.value_heads * kShape.value_dim;
  const Matrix inputs = noise("inputs", kShape.inputs());
  const Matrix gates = noise("gates", 2 * kShape.value_heads);
  const Matrix out = noise("out", values);
  const float* ones = loader.load_floats(std::vector(size_t{1} * kShape.taps * values, 1.0F));

  Stream stream;
  const DeltaRules rules(stream, options, test.sequences, memory);
  StepQueue queue(options.limits, 1);
  queue.begin(stream, step, {});
  const Graph graph = stream.capture([&] {
    for (int layer = 0; layer < layers; ++layer) {
      rules.launch(stream, queue.device_step(), {test.rows == 1, rows},
                   {{layer, ones, ones, ones, ones, ones, ones, 1e-6F}, inputs, gates, out});
    }
  });
  const double seconds = median_seconds(7, stream, graph);
  return {seconds / layers,
          2e-9 * static_cast<double>(options.cache.state_bytes()) * test.sequences / seconds};
}

}  // namespace warploom::cuda
