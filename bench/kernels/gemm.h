#pragma once

#include <functional>
#include <string_view>

#include "cuda/gemm.h"
#include "cuda/weights.h"

namespace warploom::cuda {

struct Projection {
  std::string_view name;
  int weight_rows;
  int inputs;
  Writer writer;  // Of its input.
  bool gated = false;
  int experts = 0;  // If any, they have equal shares of the rows.
  bool mxfp4 = false;
};

// One product, on copies of its weight that together exceed the L2 cache.
class GemmBench {
 public:
  // Without scaling, the weights are in 16 bits.
  GemmBench(const Projection& projection, Scaling scaling, int max_rows);

  GemmShape shape(int rows) const { return product(weights_[0], rows).shape(); }
  const Linear& weight() const { return weights_[0]; }
  double weight_bytes() const;
  double operations(int rows) const { return 2.0 * rows * weights_[0].weight_rows * in_.cols; }
  const Matrix& in() const { return in_; }
  const Matrix& out() const { return out_; }

  double seconds(int rows);  // As the engine launches it.
  double seconds(int rows, const std::function<void(Stream&, Product)>& launch);

 private:
  Product product(const PackedLinear& weight, int rows) const;
  void upload_rows(int rows);
  void add_codes(Matrix& matrix, Scaling scaling);

  Stream stream_;
  std::vector<PackedLinear> weights_;
  Region memory_;
  DeviceMemory counts_ = allocate_device(sizeof(SpanCounts));
  DeviceMemory spans_;
  Matrix in_;
  Matrix out_;
};

}  // namespace warploom::cuda
