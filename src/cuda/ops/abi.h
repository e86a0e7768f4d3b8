// How `warploom.ops` and `warploom.memory` reach the library. The wheel holds both sides, so this
// is no public interface and may change in any release.
#pragma once

#include <cstddef>
#include <cstdint>

struct warploom_error;

namespace warploom {

// A number, or a tensor as DLPack describes it.
struct OpArgument {
  static constexpr int32_t kNumber = -1;
  static constexpr int32_t kNoGpu = -1;

  const char* name;
  double number = 0;
  int32_t rank = kNumber;
  void* data = nullptr;
  const int64_t* shape = nullptr;
  const int64_t* strides = nullptr;  // In elements.
  uint8_t type_code = 0;
  uint8_t type_bits = 0;
  int32_t gpu = kNoGpu;
};

struct OpCall {
  const char* name;
  const OpArgument* arguments;  // Without the optional ones that were left out.
  size_t count;
  void* stream;
  // Gives a dense tensor on the GPU, which the stream may use, or null if that failed or it has no
  // elements. `name` is that of a result, or empty for scratch. `dtype` is in PyTorch's spelling.
  void* (*allocate)(void* context, const char* name, const char* dtype, const int64_t* shape,
                    int32_t rank);
  void* context;
};

// On the caller's region of that number, which is made on first use.
struct RegionCall {
  enum class Verb : int32_t { kEnter, kLeave, kPause, kResume };

  Verb verb;
  int32_t region;
  bool keeps_contents;  // In a pause.
};

}  // namespace warploom

#pragma GCC visibility push(default)
extern "C" {
warploom_error* warploom_private_op(const warploom::OpCall* call);
warploom_error* warploom_private_region(const warploom::RegionCall* call);
// As PyTorch's pluggable allocator calls them. Memory is of the region that the thread has entered.
void* warploom_private_allocate(size_t bytes, int gpu, void* stream);
void warploom_private_free(void* memory, size_t bytes, int gpu, void* stream);
}
#pragma GCC visibility pop
