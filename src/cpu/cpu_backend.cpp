#include "cpu/cpu_backend.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <deque>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/os.h"
#include "base/thread_pool.h"
#include "cpu/adapters.h"
#include "cpu/cache_port.h"
#include "cpu/collectives.h"
#include "cpu/delta_rules.h"
#include "cpu/expert_exchange.h"
#include "cpu/kernels.h"
#include "cpu/matrices.h"
#include "cpu/paged_attention.h"
#include "cpu/products.h"
#include "cpu/router.h"
#include "cpu/sampler.h"
#include "cpu/tasks.h"
#include "cpu/weights.h"

namespace warploom {
namespace cpu {
namespace {

class CpuBackend final : public MeteredBackend {
 public:
  CpuBackend(const BackendOptions& options, const InstructionSet& instructions, bool reads_weights)
      : options_(options),
        title_(instructions.title),
        kernels_(instructions.make_kernels(options, instructions.extensions)),
        memory_bytes_(static_cast<size_t>(options.memory_fraction *
                                          static_cast<double>(available_memory_bytes()))),
        pool_(options.threads),
        weights_(options.dtype, kernels_),
        matrices_(kernels_),
        sampler_(options, kernels_),
        products_(kernels_, pool_, matrices_),
        adapters_(options_, kernels_, pool_, matrices_),
        router_(options.experts, kernels_, pool_),
        attention_(options_, kernels_, pool_, matrices_),
        delta_rules_(options_.cache, kernels_, pool_) {
    if (!reads_weights) weights_.skip_matrices();
    if (options.peers.experts.size() > 1) exchange_.emplace(options_, kernels_, matrices_, router_);
  }

  std::string description() const override {
    return fmt::format("CPU, {}, {} thread{}", title_, pool_.threads(),
                       pool_.threads() == 1 ? "" : "s");
  }

  size_t free_bytes() const override {
    const auto [weights, scratch] = memory_use();
    const size_t taken = weights + scratch + attention_.cache_bytes() + delta_rules_.bytes();
    return memory_bytes_ - std::min(memory_bytes_, taken);
  }

  MemoryUse memory_use() const override {
    return {weights_.bytes(), matrices_.bytes() + sampler_.bytes()};
  }

  const Linear& pack(const LinearSource& source) override { return weights_.pack(source, pool_); }

  const Linear& pack_experts(std::span<const LinearSource> experts) override {
    return weights_.pack_experts(experts, pool_);
  }

  const Expansion& pack_expansion(const MatrixSource& weight) override {
    return weights_.pack_expansion(weight, options_.cache.latent.value(), pool_);
  }

  const float* pack_floats(std::span<const float> values) override {
    return weights_.pack_floats(values);
  }

  Matrix allocate(Rows rows, int cols, Role role) override {
    const DType dtype = role == Role::kLinearInput ? kernels_.input_dtype : DType::kFloat32;
    return matrices_.allocate(capacity_of(rows), cols, dtype);
  }

  Matrix input_for(const Linear& reader, const Matrix& matrix, Writer writer) override {
    return products_.input_for(reader, matrix, writer);
  }

  void start(int pages, std::function<void()> forward) override {
    forward_ = std::move(forward);
    attention_.allocate_cache(pages);
  }

  void allocate_states(int states) override { delta_rules_.allocate(states); }

  std::unique_ptr<CachePort> open_states() override {
    return std::make_unique<HostCachePort>(delta_rules_.memory(std::string(title_)),
                                           passed_recurrent_layers_);
  }

  std::unique_ptr<CachePort> open_cache() override {
    return std::make_unique<HostCachePort>(attention_.memory(std::string(title_)), passed_layers_);
  }

  int steps_in_flight() const override { return 1; }
  int prompt_context_tokens() const override { return 0; }
  int row_tile() const override { return 1; }

  void submit(const Step& step) override {
    if (deferred_) throw Error("a step was submitted while another waits for its masks");
    step_ = &step;
    places_.clear();
    for (const StepSequence& sequence : step.sequences) {
      for (int i = 0; i < sequence.rows; ++i) {
        places_.push_back({&sequence, sequence.first_position + i});
      }
    }
    attention_.begin_step(step, places_);
    adapters_.begin_step(step);
    sampler_.reset_slots(step);
    unread_.emplace_back(step.outputs.size());
    forward_();
    if (step.masks > 0) {
      deferred_ = step;
    } else {
      sample_outputs(step, {});
    }
  }

  void sample_masked(std::span<const MaskWord> masks) override {
    if (!deferred_ || unread_.size() > 1 ||
        std::ssize(masks) != int64_t{deferred_->masks} * mask_words(options_.vocabulary)) {
      throw Error("masks came that the oldest step does not wait for");
    }
    sample_outputs(*deferred_, masks);
    deferred_.reset();
  }

  std::span<const SampleResult> wait() override {
    if (unread_.empty()) throw Error("waited for a step that was never submitted");
    if (deferred_ && unread_.size() == 1) throw Error("waited for a step that lacks its masks");
    results_ = std::move(unread_.front());
    unread_.pop_front();
    return results_;
  }

  ExpertLoad expert_load() const override { return router_.load(); }

  // Weights that are kept have nowhere else to go.
  void release(MemoryTag tag, bool keeps_contents) override {
    if (keeps_contents) return;
    if (tag == MemoryTag::kWeights) {
      weights_.discard();
      lacks_weights_ = true;
    } else {
      attention_.discard_cache();
      delta_rules_.discard();
      matrices_.discard();
    }
  }

  // Pages become resident as they are written.
  void restore(const MemoryTags& tags) override {
    if (!tags.contains(MemoryTag::kWeights) || !lacks_weights_) return;
    if (const size_t available = available_memory_bytes(); available < weights_.bytes()) {
      throw UnavailableError("the weights need {:.2f} GB of memory, and {:.2f} GB are free",
                             static_cast<double>(weights_.bytes()) / 1e9,
                             static_cast<double>(available) / 1e9);
    }
    lacks_weights_ = false;
  }

  void repack(const Linear& linear, std::span<const LinearSource> sources) override {
    weights_.repack(linear, sources, pool_);
  }

  void repack_expansion(const Expansion& expansion, const MatrixSource& weight) override {
    weights_.repack(static_cast<const PackedExpansion&>(expansion), weight,
                    options_.cache.latent.value(), pool_);
  }

  void repack_floats(const float* floats, std::span<const float> values) override {
    std::ranges::copy(values, const_cast<float*>(floats));
  }

  void adapt(AdapterId adapter, std::span<const LinearChange> changes) override {
    for (const auto& [linear, read] : changes) {
      adapters_.add(adapter, static_cast<const PackedLinear&>(*linear), read());
    }
  }

  void drop_adapter(AdapterId adapter) override { adapters_.drop(adapter); }

  void embed(const Linear& tokens, float scale, const Linear* positions,
             const Matrix& out) override {
    float rounded = 0;
    convert(&scale, DType::kFloat32, &rounded, options_.dtype, 1);
    convert(&rounded, options_.dtype, &scale, DType::kFloat32, 1);
    for_each_row(Rows::kTokens, 1, [&](int row) {
      const Place& place = places_[row];
      TokenId token = step_->tokens[row];
      if (token == kTokenFromSlot) token = sampler_.last_token(place.sequence->slot);
      float* to = row_floats(out, row);
      std::fill_n(to, out.cols, 0.0F);
      weights_.add_row(packed(tokens), token, to);
      if (scale != 1) scale_row(out, row, scale);
      if (positions != nullptr) weights_.add_row(packed(*positions), place.position, to);
    });
  }

  void rotary_angles(const Rotary& rotary, const Matrix& angles) override {
    const int half = angles.cols / 2;
    for_each_row(Rows::kTokens, 4, [&](int row) {
      float* to = row_floats(angles, row);
      for (int i = 0; i < half; ++i) {
        const float angle = static_cast<float>(places_[row].position) * rotary.frequencies[i];
        to[i] = std::cos(angle) * rotary.scale;
        to[half + i] = std::sin(angle) * rotary.scale;
      }
    });
  }

  void gather(const Matrix& tokens, const Matrix& outputs) override {
    for_each_row(Rows::kOutputs, 4, [&](int row) {
      std::copy_n(row_floats(tokens, step_->outputs[row].row), tokens.cols,
                  row_floats(outputs, row));
    });
  }

  void copy(Rows rows, const Matrix& in, const Matrix& out) override {
    normalize(rows, {}, in, out);
  }

  void normalize(Rows rows, const Norm& norm, const Matrix& in, const Matrix& out) override {
    for_each_row(rows, 4, [&](int row) {
      kernels_.normalize_row(norm, row_floats(in, row), out, row);
      if (out.codes.data != nullptr) kernels_.quantize_row(out, row);
    });
  }

  void add_normalized(Rows rows, const Norm& norm, const Matrix& branch, const float* scale,
                      const Matrix& sum) override {
    for_each_row(rows, 4, [&](int row) {
      float* values = row_floats(branch, row);
      kernels_.normalize_row(norm, values, branch, row);
      kernels_.add_scaled(values, 1, sum.cols, row_floats(sum, row));
      std::fill_n(values, branch.cols, 0.0F);
      if (scale != nullptr) scale_row(sum, row, *scale);
    });
  }

  void multiply(Rows rows, const Matrix& in, Factors kind, const Matrix& factors,
                const Matrix& out) override {
    for_each_row(rows, 4, [&](int row) {
      kernels_.multiply_row(row_floats(in, row), kind, row_floats(factors, row), out, row);
      if (out.codes.data != nullptr) kernels_.quantize_row(out, row);
    });
  }

  void cap_logits(float cap, const Matrix& logits) override {
    for_each_row(Rows::kOutputs, 1,
                 [&](int row) { kernels_.cap(cap, row_floats(logits, row), logits.cols); });
  }

  void linear(Rows rows, const Linear& linear, const Matrix& in, const Matrix& out) override {
    if (rows == Rows::kRouted) {
      products_.multiply(static_cast<const PackedExperts&>(linear), expert_rows(), in, out);
    } else {
      const PackedLinear weight = adapters_.applied(packed(linear), rows, in);
      const auto multiply = [&](const Matrix& to) {
        products_.multiply(weight, count_of(rows), in, to);
      };
      weight.adds ? add_over_ranks(count_of(rows), out, multiply) : multiply(out);
    }
    quantize(rows, out);
  }

  void attention(const Attention& layer, const Matrix& qkv, const Matrix* angles,
                 const Matrix& out) override {
    attention_.attend(layer, qkv, angles, out);
    passed_layers_ += layer.frees;
    quantize(Rows::kTokens, out);
  }

  void latent_attention(const LatentAttention& layer, const Matrix& queries, const Matrix& latents,
                        const Matrix& angles, const Matrix& out) override {
    attention_.attend(layer, queries, latents, angles, out);
    ++passed_layers_;
    quantize(Rows::kTokens, out);
  }

  void delta_rule(const DeltaRule& layer, const Matrix& inputs, const Matrix& gates,
                  const Matrix& out) override {
    delta_rules_.run(*step_, layer, inputs, gates, out);
    ++passed_recurrent_layers_;
    quantize(Rows::kTokens, out);
  }

  void share_columns(Rows rows, const Matrix& matrix) override {
    cpu::share_columns(peers().tensor, matrix, count_of(rows));
  }

  void send_on(const Matrix& residual) override {
    const Group& stages = peers().pipeline;
    send_rows(stages, stages.index() + 1, residual, {0, count_of(Rows::kTokens)});
  }

  void take_over(const Matrix& residual) override {
    const Group& stages = peers().pipeline;
    receive_rows(stages, stages.index() - 1, residual, {0, count_of(Rows::kTokens)});
  }

  void route(Rows rows, const Routing& routing, const Matrix& logits) override {
    const int count = routed_tokens_ = count_of(rows);
    router_.route(count, exchange_ ? share_of(count, peers().tensor) : Share{0, count}, routing,
                  logits);
  }

  void dispatch(const Matrix& in, const Matrix& routed) override {
    exchange_ ? exchange_->dispatch(in, routed) : router_.dispatch(in, routed);
  }

  void combine(const Matrix& routed, const Matrix& residual) override {
    if (exchange_) {
      exchange_->combine(routed, residual);
      return share_rows(peers().tensor, residual, routed_tokens_);
    }
    add_over_ranks(routed_tokens_, residual,
                   [&](const Matrix& sum) { router_.combine(routed, sum); });
  }

  void sample(const Matrix& logits) override { logits_ = logits; }

  void write(const Matrix& matrix, std::span<const float> values) override {
    matrices_.write(matrix, values);
  }

  std::vector<float> read(const Matrix& matrix, int rows) override {
    return matrices_.read(matrix, rows);
  }

 private:
  static const PackedLinear& packed(const Linear& linear) {
    return static_cast<const PackedLinear&>(linear);
  }

  static void scale_row(const Matrix& matrix, int row, float scale) {
    for (float& value : std::span(row_floats(matrix, row), matrix.cols)) value *= scale;
  }

  const Peers& peers() const { return options_.peers; }

  const ExpertRows& expert_rows() const {
    return exchange_ ? exchange_->expert_rows() : router_.expert_rows();
  }

  // `add` adds this rank's part to the matrix that it is given.
  template <typename Add>
  void add_over_ranks(int rows, const Matrix& sum, const Add& add) {
    if (peers().tensor.size() == 1) return add(sum);
    if (partial_.cols != sum.cols) {
      partial_ = matrices_.allocate(options_.limits.rows, sum.cols, DType::kFloat32);
    }
    std::fill(row_floats(partial_, 0), row_floats(partial_, rows), 0.0F);
    add(partial_);
    add_partials(peers().tensor, kernels_, partial_, sum, rows);
  }

  int capacity_of(Rows rows) const {
    const int replicas = peers().replicas();
    if (rows == Rows::kRouted) return replicas * options_.limits.rows * options_.experts.top_k;
    return rows == Rows::kTokens ? options_.limits.rows : options_.limits.outputs;
  }

  int count_of(Rows rows) const {
    if (rows == Rows::kRouted) return expert_rows().rows();
    return static_cast<int>(rows == Rows::kTokens ? places_.size() : step_->outputs.size());
  }

  template <typename Body>
  void for_each_row(Rows rows, int min_rows, const Body& body) {
    cpu::for_each_row(pool_, count_of(rows), min_rows, body);
  }

  // A pass of its own, for writers whose tasks own less than a block of a row.
  void quantize(Rows rows, const Matrix& matrix) {
    if (matrix.codes.data == nullptr) return;
    for_each_row(rows, 4, [&](int row) { kernels_.quantize_row(matrix, row); });
  }

  void sample_outputs(const Step& step, std::span<const MaskWord> masks) {
    if (logits_.data == nullptr) return;
    const size_t words = mask_words(options_.vocabulary);
    pool_.run(static_cast<int>(step.outputs.size()), [&](int row, int thread) {
      const StepOutput& output = step.outputs[row];
      const MaskWord* mask = output.mask == kNoMask ? nullptr : &masks[output.mask * words];
      unread_.back()[row] = sampler_.sample(step, output, row_floats(logits_, row), mask, thread);
    });
  }

  BackendOptions options_;
  std::string_view title_;
  Kernels kernels_;
  size_t memory_bytes_;  // What was available before the first weight.
  ThreadPool pool_;
  Weights weights_;
  Matrices matrices_;
  Sampler sampler_;
  Products products_;
  Adapters adapters_;
  Router router_;
  PagedAttention attention_;
  DeltaRules delta_rules_;
  std::optional<ExpertExchange> exchange_;  // Where other ranks hold other experts.
  Matrix partial_;                          // This rank's part of a sum over tensor ranks.
  std::function<void()> forward_;
  std::atomic<int64_t> passed_layers_ = 0;
  std::atomic<int64_t> passed_recurrent_layers_ = 0;
  bool lacks_weights_ = false;

  // Valid inside `submit`.
  const Step* step_ = nullptr;
  std::vector<Place> places_;
  int routed_tokens_ = 0;  // Of the last `route`.

  Matrix logits_;                 // Without data if `forward` does not sample.
  std::optional<Step> deferred_;  // The last step, until it has its masks.
  std::deque<std::vector<SampleResult>> unread_;
  std::vector<SampleResult> results_;
};

std::unique_ptr<MeteredBackend> make_backend(const BackendOptions& options, bool reads_weights) {
  if (options.threads < 1) throw InputError("--threads is {}; give at least 1", options.threads);
  check_options(options);
  return std::make_unique<CpuBackend>(options, choose_instruction_set(), reads_weights);
}

}  // namespace
}  // namespace cpu

std::unique_ptr<MeteredBackend> make_cpu_backend(const BackendOptions& options) {
  return cpu::make_backend(options, true);
}

std::unique_ptr<MeteredBackend> make_cpu_sizer(const BackendOptions& options) {
  return cpu::make_backend(options, false);
}

}  // namespace warploom
