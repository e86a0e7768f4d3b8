#pragma once

#include <map>
#include <span>
#include <unordered_map>
#include <vector>

#include "cpu/matrices.h"
#include "cpu/weights.h"

namespace warploom::cpu {

// LoRA adapters, and what they add to the rows of a product.
class Adapters {
 public:
  Adapters(const BackendOptions& options, const Kernels& kernels, ThreadPool& pool,
           Matrices& matrices)
      : options_(options), kernels_(kernels), pool_(pool), matrices_(matrices) {}

  // As in Backend.
  void add(AdapterId id, const PackedLinear& weight, const LowRank& change);
  void drop(AdapterId id) { adapters_.erase(id); }

  void begin_step(const Step& step);
  // `weight`, with row biases for this input. They are valid until the next call.
  PackedLinear applied(const PackedLinear& weight, Rows rows, const Matrix& in);

 private:
  struct Change {
    PackedLinear down;
    PackedLinear up;  // It writes whole panels, as the weight's are laid out.
  };
  struct Adapter {
    Weights weights;
    std::unordered_map<const PackedLinear*, Change> changes;
  };
  // Rows that one call of a kernel takes.
  struct Run {
    const Adapter* adapter;
    Range rows;
  };
  enum class Use { kInput, kReduced, kBiases };

  static void append(std::vector<Run>& runs, const Adapter* adapter, int row);
  const Matrix& scratch(Use use, int cols);

  const BackendOptions& options_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  Matrices& matrices_;
  std::map<AdapterId, Adapter> adapters_;
  // One for each width, as a product reads the zeros that follow a row.
  std::map<std::pair<Use, int>, Matrix> scratch_;
  std::vector<Run> token_runs_;
  std::vector<Run> output_runs_;
  std::vector<const float*> row_biases_;
};

}  // namespace warploom::cpu
