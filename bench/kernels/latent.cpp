#include "latent.h"

#include "checkpoint/noise.h"
#include "cuda/gpu.h"
#include "cuda/latent_attention.h"
#include "cuda/step_queue.h"
#include "timing.h"

namespace warploom::cuda {

AttentionTime time_latent_decode(int heads, int tokens) {
  constexpr int kBatch = 128;
  constexpr int kShortest = 4096;
  constexpr int kLongest = 12288;
  constexpr int kLaunches = 4;
  const DType dtype = bench_dtype();

  Step step;
  double cached = 0;
  for (int i = 0; i < kBatch; ++i) {
    const int length = kShortest + (kLongest - kShortest) * i / (kBatch - 1);
    add_sequence(step, length, tokens, static_cast<int>(step.pages.size()));
    cached += length;
  }
  const StepLimits limits{kBatch, kBatch * tokens, kBatch, kLongest};

  Region memory;
  WeightLoader loader(dtype, 16, memory, memory);
  const auto noise = [&](std::string_view name, int rows, int cols) {
    return Matrix{loader.load({noise_matrix(name, rows, cols)}).weight, dtype, rows, cols, cols};
  };
  const auto each_head = [&](std::string_view name, int cols) {
    return HeadRows{noise(name, limits.rows * heads, cols).data, heads * cols, cols};
  };
  const DeviceMemory scratch = allocate_device(LatentDecode::scratch_bytes(heads));
  const LatentDecode decode{
      .cache = noise("cache", static_cast<int>(step.pages.size()) * kPageTokens, kLatentWidth),
      .latent_queries = each_head("latent", kLatentRank),
      .rotary_queries = each_head("rotary", kLatentRotary),
      .out = each_head("out", kLatentRank),
      .heads = heads,
      .scale = 1 / (24 * kNoiseDeviation * kNoiseDeviation),  // Scores have a deviation of 1.
      .scratch = scratch.get()};

  Stream stream;
  stream.clear(scratch.get(), LatentDecode::scratch_bytes(heads));
  StepQueue queue(limits, 1);
  AttentionPlan plan;
  plan.replace(step, PagedLatents::shape(heads, limits));
  queue.begin(stream, step, plan);
  const Graph graph = stream.capture([&] {
    for (int i = 0; i < kLaunches; ++i) decode.launch(stream, queue.device_step());
  });
  const double seconds = median_seconds(7, stream, graph) / kLaunches;
  return {seconds, cached * kLatentPageBytes / kPageTokens / seconds / 1e9,
          cached * tokens * heads * 2 * (kLatentWidth + kLatentRank) / seconds / 1e12};
}

}  // namespace warploom::cuda
