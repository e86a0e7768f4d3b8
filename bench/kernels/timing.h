#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <vector>

namespace warploom::cuda {

// After one run that does not count.
inline double median_seconds(int runs, const std::function<void()>& run) {
  run();
  std::vector<double> seconds(runs);
  for (double& sample : seconds) {
    const auto start = std::chrono::steady_clock::now();
    run();
    sample = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(seconds);
  return seconds[runs / 2];
}

}  // namespace warploom::cuda
