#include "cuda/sizer.h"

#include <algorithm>
#include <bit>
#include <deque>

#include "cuda/attention.h"
#include "cuda/buffers.h"
#include "cuda/experts.h"
#include "cuda/matrices.h"
#include "cuda/step_queue.h"
#include "cuda/weight_layout.h"

namespace warploom {
namespace cuda {
namespace {

// For what only a real start can measure: streams, page tables, kernels that load on first use, the
// loader's staging, and the rest of half-used blocks.
constexpr size_t kDriverMarginBytes = size_t{160} << 20;

// The driver gives whole blocks, and packs what is at most half of one with others.
constexpr size_t kBlockBytes = size_t{2} << 20;
constexpr size_t kSmallestBytes = 512;

size_t footprint(size_t bytes, bool can_pause) {
  if (bytes == 0) return 0;
  if (can_pause || bytes > kBlockBytes / 2) return round_up(bytes, kBlockBytes);
  return std::bit_ceil(std::max(bytes, kSmallestBytes));
}

// NOLINTBEGIN(readability-named-parameter)
class Sizer final : public MeteredBackend {
 public:
  Sizer(const BackendOptions& options, CardLedger& ledger)
      : options_(options), ledger_(ledger), at_start_(ledger.taken_bytes) {
    if (at_start_ == 0) take(kDriverMarginBytes);
    for (const size_t bytes : StepQueue::allocations(options.limits, options.vocabulary,
                                                     ledger.card.shape.multiprocessors)) {
      take(bytes);
    }
    buffers_.allocate_slots();
    if (options.experts.experts == 0) return;
    for (const size_t bytes : Experts::allocations(options)) take(bytes);
  }

  std::string description() const override { return ledger_.card.name; }

  size_t free_bytes() const override {
    const GpuCard& card = ledger_.card;
    const size_t all = ledger_.taken_bytes * options_.gpu_sharers;
    return buffers_.bytes_left(card.total_bytes, taken_bytes(),
                               card.free_bytes - std::min(all, card.free_bytes));
  }

  size_t bytes_to_start() const override { return buffers_.bytes_to_start(); }
  MemoryUse memory_use() const override { return buffers_.memory_use(taken_bytes()); }

  const Linear& pack(const LinearSource& source) override {
    buffers_.expect(linears_.emplace_back(count(source)), source);
    return linears_.back();
  }

  const Linear& pack_experts(std::span<const LinearSource> experts) override {
    linears_.push_back(count(layout_of_experts(experts, options_.dtype), has_bias(experts)));
    buffers_.expect_experts(linears_.back(), experts);
    return linears_.back();
  }

  const Expansion& pack_expansion(const MatrixSource& weight) override {
    buffers_.expect(load_expansion([&](const LinearSource& part) { return count(part); }, weight));
    return expansion_;
  }

  const float* pack_floats(std::span<const float> values) override {
    buffers_.expect(values);
    return reinterpret_cast<const float*>(take(values.size_bytes()));
  }

  Matrix allocate(Rows rows, int cols, Role role) override {
    return buffers_.allocate(rows, cols, role);
  }

  Matrix input_for(const Linear& reader, const Matrix& matrix, Writer writer) override {
    return buffers_.input_for(reader, matrix, writer);
  }

  // Some shapes are refused only as their kernels are launched.
  void start(int, std::function<void()> forward) override { forward(); }

  void embed(const Linear&, float, const Linear*, const Matrix& out) override {
    threads_for_row(out);
  }
  void copy(Rows, const Matrix&, const Matrix& out) override { threads_for_row(out); }
  void normalize(Rows, const Norm&, const Matrix&, const Matrix& out) override {
    threads_for_row(out);
  }
  void multiply(Rows, const Matrix&, Factors, const Matrix&, const Matrix& out) override {
    threads_for_row(out);
  }
  void attention(const Attention& layer, const Matrix& qkv, const Matrix* angles,
                 const Matrix& out) override {
    PagedLayer::check(options_.cache.layers.at(layer.layer).head_dim, {layer, qkv, angles, out});
  }

  void allocate_states(int) override {}
  void rotary_angles(const Rotary&, const Matrix&) override {}
  void gather(const Matrix&, const Matrix&) override {}
  void add_normalized(Rows, const Norm&, const Matrix&, const float*, const Matrix&) override {}
  void cap_logits(float, const Matrix&) override {}
  void linear(Rows, const Linear&, const Matrix&, const Matrix&) override {}
  void latent_attention(const LatentAttention&, const Matrix&, const Matrix&, const Matrix&,
                        const Matrix&) override {}
  void delta_rule(const DeltaRule&, const Matrix&, const Matrix&, const Matrix&) override {}
  void share_columns(Rows, const Matrix&) override {}
  void send_on(const Matrix&) override {}
  void take_over(const Matrix&) override {}
  void route(Rows, const Routing&, const Matrix&) override {}
  void dispatch(const Matrix&, const Matrix&) override {}
  void combine(const Matrix&, const Matrix&) override {}
  void sample(const Matrix&) override {}

  // It has no steps.
  int steps_in_flight() const override { return 0; }
  int prompt_context_tokens() const override { return 0; }
  int row_tile() const override { return 1; }
  std::unique_ptr<CachePort> open_cache() override { refuse(); }
  std::unique_ptr<CachePort> open_states() override { refuse(); }
  void submit(const Step&) override { refuse(); }
  void sample_masked(std::span<const MaskWord>) override { refuse(); }
  std::span<const SampleResult> wait() override { refuse(); }
  ExpertLoad expert_load() const override { refuse(); }
  void release(MemoryTag, bool) override { refuse(); }
  void restore(const MemoryTags&) override { refuse(); }
  void repack(const Linear&, std::span<const LinearSource>) override { refuse(); }
  void repack_expansion(const Expansion&, const MatrixSource&) override { refuse(); }
  void repack_floats(const float*, std::span<const float>) override { refuse(); }
  void adapt(AdapterId, std::span<const LinearChange>) override { refuse(); }
  void drop_adapter(AdapterId) override { refuse(); }
  void write(const Matrix&, std::span<const float>) override { refuse(); }
  std::vector<float> read(const Matrix&, int) override { refuse(); }

 private:
  [[noreturn]] static void refuse() { throw Error("a sizer only plans"); }

  // The ranks that share a card are taken to be alike.
  size_t taken_bytes() const { return (ledger_.taken_bytes - at_start_) * options_.gpu_sharers; }

  // The address is nobody else's and never null, and nothing lies there.
  std::byte* take(size_t bytes, bool can_pause = false) {
    const size_t address = ledger_.taken_bytes;
    ledger_.taken_bytes += footprint(bytes, can_pause);
    return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  PackedLinear count(const PackedLinear& packed, bool biased) {
    const auto [matrix, scales, bias, order] = allocations_of(packed, biased);
    take(matrix, options_.can_release);
    for (const size_t bytes : {scales, bias, order}) take(bytes);
    return packed;
  }

  PackedLinear count(const LinearSource& source) {
    return count(layout_of(source, options_.dtype), !source.bias.empty());
  }

  BackendOptions options_;
  CardLedger& ledger_;
  size_t at_start_;  // Of the ledger.
  Adapters adapters_{options_};
  Buffers buffers_{options_, adapters_, ledger_.card.shape, [this](size_t bytes) {
                     return take(bytes, options_.can_release && options_.peers.is_alone());
                   }};
  std::deque<PackedLinear> linears_;
  Expansion expansion_;
};
// NOLINTEND(readability-named-parameter)

}  // namespace
}  // namespace cuda

GpuCard visible_card(int gpu) {
  const cuda::Gpu& card = cuda::Gpu::use(gpu);
  const auto [free, total] = card.memory();
  return {card.name(), total, free, card.shape()};
}

std::unique_ptr<MeteredBackend> make_cuda_sizer(const BackendOptions& options, CardLedger& ledger) {
  cuda::check_runnable(options, ledger.card.shape.kernels);
  return std::make_unique<cuda::Sizer>(options, ledger);
}

}  // namespace warploom
