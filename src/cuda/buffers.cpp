#include "cuda/buffers.h"

#include <algorithm>

#include "base/error.h"
#include "cuda/attention.h"
#include "cuda/collectives.h"
#include "cuda/delta_rules.h"
#include "cuda/experts.h"
#include "cuda/integer_gemm.h"
#include "cuda/matrices.h"
#include "cuda/weight_layout.h"

namespace warploom::cuda {
namespace {

// Kept free for kernels, and for graphs, which take 0.6 MiB for a dense layer at the default
// limits.
constexpr size_t kReserveBytes = size_t{48} << 20;
constexpr size_t kLaunchReserveBytes = size_t{128} << 10;
constexpr int kDenseLaunches = 8;
constexpr int kExpertsLaunches = 7;
constexpr int kExchangeLaunches = 5;
constexpr int kAdapterLaunches = 6;

// What `start` takes besides the cache.
size_t reserve_bytes(const BackendOptions& options, const GpuShape& gpu) {
  const bool latent = options.cache.latent.has_value();
  const bool recurs = options.cache.recurrent_layers > 0;
  const int launches = kDenseLaunches + (options.experts.experts > 0 ? kExpertsLaunches : 0) +
                       (options.peers.sharing_layers().size() > 1 ? kExchangeLaunches : 0) +
                       (latent ? PagedLatents::layer_launches(options) : 0) +
                       (options.reports_layers ? 1 : 0) + (recurs ? DeltaRules::kLayerLaunches : 0);
  const int adapted = options.adapters.slots > 0 ? launches + kAdapterLaunches : 0;
  const int layers = options.cache.layer_count() + options.cache.recurrent_layers;
  return kReserveBytes +
         kLaunchReserveBytes *
             ((launches + adapted) * layers + (adapted > 0 ? 2 : 1) * options.extra_operations) +
         (recurs ? DeltaRules::scratch_bytes(options) : 0) +
         (latent ? PagedLatents::scratch_bytes(options, gpu.multiprocessors)
                 : PagedAttention::scratch_bytes(options, gpu));
}

}  // namespace

void check_runnable(const BackendOptions& options, const GpuKernels& kernels) {
  if (options.dtype == DType::kFloat32) {
    throw InputError("the GPU does not run float32; pass --dtype {} or --device cpu",
                     kernels.has_bfloat16() ? "bfloat16" : "float16");
  }
  if (options.dtype == DType::kBFloat16 && !kernels.has_bfloat16()) {
    throw InputError("a Turing GPU does not run bfloat16; pass --dtype float16 or --device cpu");
  }
  check_options(options);
  Collectives::check(options.peers);
  if (options.cache.latent) {
    PagedLatents::check(*options.cache.latent);
  } else {
    PagedAttention::check(options);
  }
  if (options.cache.recurrent_layers > 0) DeltaRules::check(options.cache.delta);
}

Buffers::Buffers(BackendOptions& options, Adapters& adapters, const GpuShape& gpu, Zeroed zeroed)
    : options_(options), adapters_(adapters), gpu_(gpu), zeroed_(std::move(zeroed)) {
  if (options.adapters.slots > 0) options.overlap_rows = 0;  // An adapter needs all of x at once.
}

SlotState Buffers::allocate_slots() const {
  const size_t slots = options_.limits.slots;
  const int stride = round_up(options_.vocabulary, kStrideMultiple);
  return {zeroed<TokenId>(slots), zeroed<TokenCount>(slots * stride), stride};
}

void Buffers::expect(PackedLinear& weight, const LinearSource& source) {
  if (source.adds && options_.peers.tensor.size() > 1 && partial_.data == nullptr) {
    partial_ = allocate(Rows::kTokens, source.weight.rows, Role::kHidden);
  }
  note(weight, {&source, 1}, Rows::kTokens);
  adapters_.expect(weight, source.adaptable_parts);
}

void Buffers::expect_experts(PackedLinear& weight, std::span<const LinearSource> sources) {
  if (routed_width_ == 0) routed_width_ = weight.inputs;
  note(weight, sources, Rows::kRouted);
}

void Buffers::expect(const PackedExpansion& expansion) {
  weight_bytes_ += matrix_bytes(expansion.keys) + matrix_bytes(expansion.values) +
                   matrix_bytes(expansion.transposed_keys);
}

// A product with integers cannot overlap with transfers.
void Buffers::note(PackedLinear& weight, std::span<const LinearSource> sources, Rows rows) {
  for (const size_t bytes : allocations_of(weight, has_bias(sources))) weight_bytes_ += bytes;
  if (!weight.has_integers()) return;
  options_.overlap_rows = 0;
  if (const size_t bytes = prepared_bytes(weight, capacity_of(rows)); bytes > 0) {
    const auto fitting = prepared_.lower_bound(bytes);
    weight.prepared =
        fitting != prepared_.end() ? fitting->second : (prepared_[bytes] = zeroed_(bytes));
  }
}

Matrix Buffers::allocate(Rows rows, int cols, Role role) const {
  Matrix matrix{.dtype = role == Role::kFloat32 ? DType::kFloat32 : options_.dtype,
                .rows = capacity_of(rows),
                .cols = cols,
                .stride = round_up(cols, kStrideMultiple)};
  matrix.data = zeroed<std::byte>(size_of(matrix.dtype) * matrix.rows * matrix.stride);
  return matrix;
}

Matrix Buffers::input_for(const Linear& reader, const Matrix& matrix, Writer writer) {
  Matrix input = matrix;
  if (reader.quantization != Quantization::kFloat8 || !gpu_.kernels.has_float8()) return input;
  Codes& codes = codes_[matrix.data];
  if (codes.data == nullptr) {
    codes = {.quantization = Quantization::kFloat8,
             .data = zeroed<uint8_t>(code_count(matrix)),
             .scales = zeroed<float>(scale_count(matrix))};
  }
  input.codes = codes;
  input.codes.scaling = input_scaling(reader, writer);
  return input;
}

size_t Buffers::bytes_to_start() const {
  return reserve_bytes(options_, gpu_) +
         Collectives::bytes(options_, partial_, gpu_.multiprocessors) +
         (options_.experts.experts > 0 ? Experts::bytes_to_join(options_, routed_width_) : 0) +
         adapters_.device_bytes(gpu_.kernels);
}

size_t Buffers::bytes_left(size_t total, size_t taken, size_t free) const {
  const auto budget = static_cast<size_t>(options_.memory_fraction * static_cast<double>(total));
  const size_t left = std::min(free, budget - std::min(taken, budget)) / options_.gpu_sharers;
  return left - std::min(bytes_to_start(), left);
}

MemoryUse Buffers::memory_use(size_t taken) const {
  taken /= options_.gpu_sharers;
  return {weight_bytes_, taken - std::min(weight_bytes_, taken) + bytes_to_start()};
}

int Buffers::capacity_of(Rows rows) const {
  if (rows == Rows::kOutputs) return options_.limits.outputs;
  if (rows == Rows::kTokens) return options_.limits.rows;
  return routed_rows(options_.experts, options_.limits.rows * options_.peers.replicas());
}

}  // namespace warploom::cuda
