#include "cuda/tensor_map.h"

#include <array>

namespace warploom::cuda {
namespace {

constexpr int kChunkBytes = 128;

// From the innermost dimension outwards.
using Sizes = std::array<int, 3>;

CUtensorMap encode(const void* data, CUtensorMapDataType type, CUtensorMapSwizzle swizzle,
                   Sizes size, std::array<cuuint64_t, 2> stride_bytes, Sizes box,
                   CUtensorMapL2promotion promotion) {
  const std::array<cuuint64_t, 3> sizes{unsigned(size[0]), unsigned(size[1]), unsigned(size[2])};
  const std::array box_sizes{unsigned(box[0]), unsigned(box[1]), unsigned(box[2])};
  const std::array<cuuint32_t, 3> steps{1, 1, 1};
  CUtensorMap map{};
  check(driver().cuTensorMapEncodeTiled(&map, type, 3, const_cast<void*>(data), sizes.data(),
                                        stride_bytes.data(), box_sizes.data(), steps.data(),
                                        CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
                                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

}  // namespace

CUtensorMap map_of_operand(const void* data, size_t row_bytes, Extent size, Extent box,
                           Fetch fetch) {
  return encode(data, CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_SWIZZLE_128B,
                {kChunkBytes, size.rows, size.chunks}, {row_bytes, kChunkBytes},
                {kChunkBytes, box.rows, box.chunks},
                fetch == Fetch::kAhead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                       : CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

CUtensorMap map_of_scales(const void* data, int stride, Extent size, Extent box) {
  const size_t bytes = stride * sizeof(float);
  return encode(data, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, CU_TENSOR_MAP_SWIZZLE_NONE,
                {size.rows, 1, size.chunks}, {bytes, bytes}, {box.rows, 1, box.chunks},
                CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

}  // namespace warploom::cuda
