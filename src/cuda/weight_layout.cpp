#include "cuda/weight_layout.h"

#include <algorithm>

#include "base/error.h"
#include "cuda/integer_image.h"
#include "cuda/kernels/gemm.h"

namespace warploom::cuda {
namespace {

constexpr int kMaxInputs = kLoaderBufferBytes / 2 / (2 * kGateRows);
constexpr int kMaxMxInputs = kMaxInputs / 2;

void check_supported(const LinearSource& source) {
  const MatrixSource& weight = source.weight;
  const int outputs = weight.rows / halves_of(source);
  const int most = source.quantization == Quantization::kMxFloat4 ? kMaxMxInputs : kMaxInputs;
  if (weight.cols % 8 != 0 || weight.cols > most || (source.gated && outputs % 8 != 0)) {
    throw InputError(
        "the GPU needs hidden and MLP widths that are multiples of 8, up to {}, and a weight is {} "
        "by {}; pass --device cpu",
        most, outputs, weight.cols);
  }
  if (source.gated && weight.scaling == Scaling::kBlocks && weight.rows % kScaleRunRows != 0) {
    throw InputError(
        "with block scales, the GPU needs an MLP width that is a multiple of {}, not {}; pass "
        "--device cpu",
        kScaleRunRows / 2, outputs);
  }
}

size_t sources_of(const PackedLinear& packed) { return std::max(packed.experts, 1); }

}  // namespace

PackedLinear layout_of(const LinearSource& source, DType dtype) {
  check_supported(source);
  const MatrixSource& weight = source.weight;
  const bool float8 = source.quantization == Quantization::kFloat8;
  const Scaling scaling = float8 ? std::max(weight.scaling, Scaling::kRows) : Scaling::kNone;
  if (float8) dtype = DType::kFloat8;
  const Int4Form int4 = source.quantization == Quantization::kInt4 ? weight.int4.form : Int4Form{};
  const PackedLinear packed{
      {weight.cols, weight.rows / halves_of(source), source.quantization, scaling, int4},
      dtype,
      weight.rows,
      round_up(weight.cols, kGemmChunkBytes / static_cast<int>(size_of(dtype))),
      source.activation,
      source.gated,
      source.adds};
  if (packed.has_integers() && bytes_of_run(packed) > kLoaderBufferBytes) {
    throw InputError(
        "a weight in {} has {} inputs, which is too many for one GPU; raise "
        "--tensor-parallel-size",
        name_of(packed.quantization), packed.inputs);
  }
  return packed;
}

// A tile that writes codes counts on zeros after the weight's last row.
PackedLinear layout_of_experts(std::span<const LinearSource> sources, DType dtype) {
  PackedLinear packed = layout_of(sources.front(), dtype);
  const bool writes_codes = packed.gated && packed.dtype == DType::kFloat8;
  packed.experts = static_cast<int>(sources.size());
  packed.expert_rows = round_up(packed.weight_rows, writes_codes ? kCodesTileCols : kScaleRunRows);
  return packed;
}

bool has_bias(std::span<const LinearSource> sources) {
  return std::ranges::any_of(sources, [](const auto& source) { return !source.bias.empty(); });
}

int rows_apart(const PackedLinear& packed) {
  return packed.experts > 0 ? packed.expert_rows : packed.weight_rows;
}

int mx_chunks(int cols) { return round_up(ceil_div(cols, kMxChunkCols), kMxChunkMultiple); }

size_t bytes_of_run(const PackedLinear& packed) {
  static_assert(kMxRunRows == kRunRows);
  if (packed.has_integers()) return integer_layout(packed).run_bytes();
  return mx_chunks(packed.inputs) * sizeof(MxTile);
}

size_t matrix_bytes(const PackedLinear& packed) {
  if (packed.has_integers() || packed.quantization == Quantization::kMxFloat4) {
    return bytes_of_run(packed) * ceil_div(rows_apart(packed), kRunRows) * sources_of(packed);
  }
  return packed.stride * size_of(packed.dtype) * packed.stacked_rows();
}

size_t scale_floats(const PackedLinear& packed) {
  if (packed.scaling == Scaling::kNone) return 0;
  if (packed.scaling == Scaling::kRows) return row_floats(packed);
  return sources_of(packed) * ceil_div(packed.inputs, kFloat8Block) *
         ceil_div(rows_apart(packed), kScaleRunRows) * kRunScalesFloats;
}

// A float for each packed row, and the zeros that a last tile reads.
size_t row_floats(const PackedLinear& packed) { return packed.stacked_rows() + kGemmMaxCols; }

size_t order_bytes(const PackedLinear& packed) {
  if (!packed.int4.reorders) return 0;
  return sizeof(int32_t) * integer_layout(packed).places * sources_of(packed);
}

std::array<size_t, 4> allocations_of(const PackedLinear& packed, bool biased) {
  return {matrix_bytes(packed), sizeof(float) * scale_floats(packed),
          biased ? sizeof(float) * row_floats(packed) : 0, order_bytes(packed)};
}

}  // namespace warploom::cuda
