// What a GPU's back end allocates around its weights, and how much that leaves. It needs no GPU, so
// the sizer makes its plan with it.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <utility>

#include "backend/memory_use.h"
#include "cuda/adapters.h"
#include "cuda/kernels/sample.h"
#include "cuda/latent_attention.h"

namespace warploom::cuda {

// Throws InputError for a dtype or shape that the kernels cannot run.
void check_runnable(const BackendOptions& options, const GpuKernels& kernels);

class Buffers {
 public:
  using Zeroed = std::function<std::byte*(size_t bytes)>;  // It keeps the ownership.

  // Both references must outlive it. It turns `overlap_rows` off where that cannot work.
  Buffers(BackendOptions& options, Adapters& adapters, const GpuShape& gpu, Zeroed zeroed);

  SlotState allocate_slots() const;

  // For each weight, once it has its own memory.
  void expect(PackedLinear& weight, const LinearSource& source);
  void expect_experts(PackedLinear& weight, std::span<const LinearSource> sources);
  void expect(const PackedExpansion& expansion);
  void expect(std::span<const float> floats) { weight_bytes_ += floats.size_bytes(); }

  // As in Backend.
  Matrix allocate(Rows rows, int cols, Role role) const;
  Matrix input_for(const Linear& reader, const Matrix& matrix, Writer writer);
  size_t bytes_to_start() const;

  // Of a card on which `taken` bytes have gone since the back end was made.
  size_t bytes_left(size_t total, size_t taken, size_t free) const;
  MemoryUse memory_use(size_t taken) const;

  const Matrix& partial() const {
    return partial_;
  }  // This rank's part of a sum over tensor ranks.

 private:
  int capacity_of(Rows rows) const;
  void note(PackedLinear& weight, std::span<const LinearSource> sources, Rows rows);

  template <typename T>
  T* zeroed(size_t count) const {
    return reinterpret_cast<T*>(zeroed_(count * sizeof(T)));
  }

  BackendOptions& options_;
  Adapters& adapters_;
  GpuShape gpu_;
  Zeroed zeroed_;
  std::map<const void*, Codes> codes_;     // By the data of their matrix.
  std::map<size_t, std::byte*> prepared_;  // By size.
  Matrix partial_;
  int routed_width_ = 0;  // The inputs of the first experts' weight.
  size_t weight_bytes_ = 0;
};

}  // namespace warploom::cuda
