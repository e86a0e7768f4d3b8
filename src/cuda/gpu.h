#pragma once

#include <cstddef>
#include <mutex>
#include <string>
#include <unordered_map>

#include "cuda/driver.h"
#include "cuda/kernel_sets.h"

namespace warploom::cuda {

// A card, with our kernels loaded into its primary context. Both stay for the life of the process.
class Gpu {
 public:
  // Each makes it current on this thread. Throws InputError if it is no card that we can run on.
  static const Gpu& use(int index);  // Among those that are visible.
  static const Gpu& use();           // The thread's last, or else the first.
  void bind() const;

  // One of kernel_wishes(), for cards that are not in use yet. The default is $WARPLOOM_KERNELS.
  static void wish_for(std::string kernels);

  // Lets kernels here use the other's memory. Throws InputError if they cannot.
  void reach(const Gpu& other) const;

  const std::string& name() const { return name_; }
  std::string description() const;  // With its kernels, if they are not the usual ones.
  const GpuKernels& kernels() const { return kernels_; }
  GpuShape shape() const { return {multiprocessors_, kernels_}; }
  int multiprocessors() const { return multiprocessors_; }
  double memory_bytes_s() const { return memory_bytes_s_; }  // What a good kernel reads.

  struct Memory {
    size_t free;
    size_t total;
  };
  Memory memory() const;

  // Ready for a launch with all the shared memory that `kernels` allows. The first call may take
  // device memory.
  CUfunction kernel(const std::string& name) const;

 private:
  explicit Gpu(int index);
  void load(const void* image);

  int index_;
  CUcontext context_ = nullptr;
  std::unordered_map<std::string, CUmodule> modules_;  // By the names of their kernels.
  mutable std::mutex mutex_;
  mutable std::unordered_map<std::string, CUfunction> ready_;  // Under the mutex.
  std::string name_;
  int multiprocessors_ = 0;
  double memory_bytes_s_ = 0;
  GpuKernels kernels_;
  std::string wish_;
};

}  // namespace warploom::cuda
