// Both ways of timing keep work queued, as the engine does, so that the host's delays do not count.
#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

#include "backend/backend.h"
#include "cuda/gpu.h"
#include "cuda/stream.h"

namespace warploom::cuda {

inline DType bench_dtype() {
  return Gpu::use().kernels().has_bfloat16() ? DType::kBFloat16 : DType::kFloat16;
}

inline double median_of(std::vector<double> samples) {
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

// After one replay that does not count.
inline double median_seconds(int runs, Stream& stream, const Graph& graph) {
  std::vector<Event> ends;
  for (int i = 0; i <= runs; ++i) {
    CUevent event = nullptr;
    check(driver().cuEventCreate(&event, CU_EVENT_DEFAULT));
    stream.replay(graph);
    stream.record(ends.emplace_back(event));
  }
  stream.synchronize();
  std::vector<double> seconds;
  for (int i = 0; i < runs; ++i) {
    float milliseconds = 0;
    check(driver().cuEventElapsedTime(&milliseconds, ends[i].get(), ends[i + 1].get()));
    seconds.push_back(milliseconds / 1e3);
  }
  return median_of(seconds);
}

// From one result to the next, after one step that does not count.
inline double median_seconds(int runs, Backend& backend, const Step& step) {
  const auto next_result = [&] {
    backend.submit(step);
    backend.wait();
    return std::chrono::steady_clock::now();
  };
  backend.submit(step);
  auto last = next_result();
  std::vector<double> seconds(runs);
  for (double& sample : seconds) {
    const auto start = last;
    last = next_result();
    sample = std::chrono::duration<double>(last - start).count();
  }
  backend.wait();
  return median_of(seconds);
}

}  // namespace warploom::cuda
