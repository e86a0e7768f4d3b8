#include "cuda/cuda_backend.h"

#include <algorithm>
#include <array>
#include <deque>
#include <limits>
#include <optional>

#include "base/error.h"
#include "base/log.h"
#include "comm/gather.h"
#include "cuda/adapters.h"
#include "cuda/attention.h"
#include "cuda/buffers.h"
#include "cuda/cache_port.h"
#include "cuda/collectives.h"
#include "cuda/delta_rules.h"
#include "cuda/experts.h"
#include "cuda/gemm.h"
#include "cuda/gpu.h"
#include "cuda/kernels/rows.h"
#include "cuda/kernels/sample.h"
#include "cuda/latent_attention.h"
#include "cuda/matrices.h"
#include "cuda/profiler_range.h"
#include "cuda/step_graphs.h"
#include "cuda/step_queue.h"

namespace warploom {
namespace cuda {
namespace {

class CudaBackend final : public MeteredBackend {
 public:
  explicit CudaBackend(const BackendOptions& options)
      : gpu_(Gpu::use(options.gpu)),
        options_(options),
        at_start_(gpu_.memory()),
        fixed_(options.gpu),
        weights_(options.gpu, options.can_release),
        cache_(options.gpu, options.can_release),
        steps_(options.limits, options.vocabulary),
        passed_(stream_, options.cache.layer_count(), options.reports_layers),
        passed_recurrent_(stream_, options.cache.recurrent_layers, false) {
    slots_ = buffers_.allocate_slots();
    if (options.experts.experts > 0) {
      experts_ = std::make_unique<Experts>(stream_, options_);
    }
  }

  ~CudaBackend() override {
    try {
      gpu_.bind();
      stream_.synchronize();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a failed step has reported it.
    }
  }

  std::string description() const override { return gpu_.description(); }

  size_t free_bytes() const override {
    const size_t free = gpu_.memory().free;
    return buffers_.bytes_left(at_start_.total, taken_bytes(free), free);
  }

  size_t bytes_to_start() const override { return buffers_.bytes_to_start(); }

  MemoryUse memory_use() const override {
    return buffers_.memory_use(taken_bytes(gpu_.memory().free));
  }

  const Linear& pack(const LinearSource& source) override {
    gpu_.bind();
    buffers_.expect(keep(loader().load(source)), source);
    return linears_.back();
  }

  const Linear& pack_experts(std::span<const LinearSource> experts) override {
    gpu_.bind();
    buffers_.expect_experts(keep(loader().load_experts(experts)), experts);
    experts_->expect(linears_.back());
    return linears_.back();
  }

  const Expansion& pack_expansion(const MatrixSource& weight) override {
    gpu_.bind();
    buffers_.expect(expansions_.emplace_back(load_expansion(loader(), weight)));
    return expansions_.back();
  }

  const float* pack_floats(std::span<const float> values) override {
    gpu_.bind();
    buffers_.expect(values);
    return loader().load_floats(values);
  }

  Matrix allocate(Rows rows, int cols, Role role) override {
    return buffers_.allocate(rows, cols, role);
  }

  Matrix input_for(const Linear& reader, const Matrix& matrix, Writer writer) override {
    if (writer == Writer::kNorm || writer == Writer::kDispatch) {
      forms_ = mix_bits(forms_ + static_cast<uint64_t>(input_scaling(reader, writer)));
    }
    return buffers_.input_for(reader, matrix, writer);
  }

  void start(int pages, std::function<void()> forward) override {
    gpu_.bind();
    loader_.reset();
    if (options_.gpu_sharers > 1) {
      // Streams take the GPU's queues in turn, and a rank must not queue behind one that waits for
      // it.
      stream_.synchronize();
      stream_ = Stream();
    }
    const std::vector<uint64_t> forms = gather_from(options_.peers.sharing_layers(), forms_);
    if (std::ranges::count(forms, forms_) != std::ssize(forms) && options_.overlap_rows > 0) {
      options_.overlap_rows = 0;
      if (options_.peers.sharing_layers().index() == 0) {
        log(LogLevel::kWarning,
            "products will not overlap with transfers, as only some ranks hold a weight in FP8");
      }
    }
    collectives_.emplace(stream_, options_, buffers_.partial());
    if (experts_) experts_->join(stream_, collectives_->experts(), collectives_->near_tensor());
    gpu_.kernel("reset_slots");  // No graph loads these two.
    gpu_.kernel("sample");
    if (options_.cache.latent) {
      latents_ = std::make_unique<PagedLatents>(stream_, options_, pages, cache_);
    } else {
      attention_ = std::make_unique<PagedAttention>(stream_, options_, pages, cache_);
    }
    adapters_.start(stream_, cache_);
    for (const bool adapts : {false, true}) {
      if (adapts && options_.adapters.slots == 0) break;
      adapts_ = adapts;
      graphs_[adapts ? 1 : 0] = StepGraphs(stream_, options_, [&](GraphShape shape) {
        graph_ = shape;
        forward();
        collectives_->make_whole(stream_);
      });
    }
    stream_.synchronize();
    // The driver's calls above may wait for every kernel on the GPU, so none may spin for a peer
    // yet.
    gather_from(options_.peers.sharing_layers(), 0);
  }

  void allocate_states(int states) override {
    gpu_.bind();
    delta_rules_.emplace(stream_, options_, states, cache_);
  }

  std::unique_ptr<CachePort> open_states() override {
    return make_cache_port(gpu_, delta_rules_.value().memory(), passed_recurrent_);
  }

  std::unique_ptr<CachePort> open_cache() override {
    return make_cache_port(gpu_, latents_ ? latents_->memory() : attention_->memory(), passed_);
  }

  int steps_in_flight() const override { return 2; }

  int prompt_context_tokens() const override {
    if (options_.cache.recurrent_layers > 0) return std::numeric_limits<int>::max();
    return options_.cache.latent ? context_tokens(options_.limits) : 0;
  }

  // Experts have tiles of their own, which the step's rows say little about.
  int row_tile() const override { return experts_ ? 1 : kRowTile; }

  void submit(const Step& step) override {
    const ProfilerRange range("warploom: submit step");
    gpu_.bind();
    const auto rows = static_cast<int>(step.tokens.size());
    plan_.replace(step, latents_ ? PagedLatents::shape(options_.query_heads, options_.limits)
                                 : attention_->shapes().front());
    const bool two_shapes = attention_ && attention_->shapes().size() > 1;
    if (two_shapes) second_plan_.replace(step, attention_->shapes().back());
    const Graph& graph = graphs_[step.adapters.empty() ? 0 : 1].fitting(
        {plan_.decodes_alone(), std::max(rows, step.peer_rows)});

    steps_.begin(stream_, step, plan_, adapters_.prepare(stream_, step),
                 two_shapes ? &second_plan_ : nullptr);
    if (!step.resets.empty()) {
      stream_.launch("reset_slots", {static_cast<int>(step.resets.size()), kSampleThreads},
                     ResetSlotsParams{steps_.device_step(), slots_});
    }
    stream_.replay(graph);
    if (step.masks == 0) end_step();
  }

  void sample_masked(std::span<const MaskWord> masks) override {
    const ProfilerRange range("warploom: sample masked step");
    gpu_.bind();
    steps_.upload_masks(stream_, masks);
    end_step();
  }

  std::span<const SampleResult> wait() override {
    const ProfilerRange range("warploom: wait for step");
    gpu_.bind();
    const std::span<const SampleResult> results = steps_.wait();
    if (experts_) experts_->read_step();
    passed_.count_step();
    passed_recurrent_.count_step();
    return results;
  }

  ExpertLoad expert_load() const override { return experts_ ? experts_->load() : ExpertLoad{}; }

  void release(MemoryTag tag, bool keeps_contents) override {
    end_repacking();
    if (tag != MemoryTag::kWeights) adapters_.empty_slots();
    region_of(tag).pause(keeps_contents);
  }

  void restore(const MemoryTags& tags) override {
    std::vector<Region*> regions;
    for (const MemoryTag tag : tags) regions.push_back(&region_of(tag));
    Region::resume(regions);
  }

  void repack(const Linear& linear, std::span<const LinearSource> sources) override {
    gpu_.bind();
    loader().reload(sources, packed(linear));
  }

  void repack_expansion(const Expansion& expansion, const MatrixSource& weight) override {
    gpu_.bind();
    reload_expansion(loader(), weight, static_cast<const PackedExpansion&>(expansion));
  }

  void repack_floats(const float* packed, std::span<const float> values) override {
    gpu_.bind();
    loader().reload_floats(packed, values);
  }

  void end_repacking() override {
    gpu_.bind();
    loader_.reset();
  }

  void adapt(AdapterId adapter, std::span<const LinearChange> changes) override {
    gpu_.bind();
    adapters_.add(adapter, changes);
  }

  void drop_adapter(AdapterId adapter) override {
    gpu_.bind();
    adapters_.drop(adapter);
  }

  void embed(const Linear& tokens, float scale, const Linear* positions,
             const Matrix& out) override {
    stream_.launch(typed("embed"), {graph_.rows, threads_for_row(out)},
                   EmbedParams{steps_.device_step(), slots_.tokens, packed(tokens).weight,
                               positions != nullptr ? packed(*positions).weight : nullptr, out.data,
                               packed(tokens).stride, out.stride, out.cols, scale});
  }

  void rotary_angles(const Rotary& rotary, const Matrix& angles) override {
    launch_rotary_angles(stream_, steps_.device_step(), graph_.rows, rotary, angles);
  }

  void gather(const Matrix& tokens, const Matrix& outputs) override {
    copy_rows(Rows::kOutputs, tokens, outputs, steps_.device_step());
  }

  void copy(Rows rows, const Matrix& in, const Matrix& out) override {
    copy_rows(rows, in, out, nullptr);
  }

  void normalize(Rows rows, const Norm& norm, const Matrix& in, const Matrix& out) override {
    if (collectives_->normalize(stream_, norm, in, out)) return;
    launch_normalize(stream_, count_of(rows), max_rows(rows), norm, in, out);
  }

  void add_normalized(Rows rows, const Norm& norm, const Matrix& branch, const float* scale,
                      const Matrix& sum) override {
    collectives_->make_whole(stream_);
    launch_add_normalized(stream_, count_of(rows), max_rows(rows), norm, branch, scale, sum);
  }

  void multiply(Rows rows, const Matrix& in, Factors kind, const Matrix& factors,
                const Matrix& out) override {
    launch_multiply(stream_, count_of(rows), max_rows(rows), in, kind, factors, out);
  }

  void cap_logits(float cap, const Matrix& logits) override {
    launch_cap(stream_, count_of(Rows::kOutputs), max_rows(Rows::kOutputs), cap, logits);
  }

  void linear(Rows rows, const Linear& weight, const Matrix& in, const Matrix& out) override {
    if (rows == Rows::kRouted) return experts_->multiply(stream_, packed(weight), in, out);
    PackedLinear product = packed(weight);
    Matrix to = out;
    const RowCount count = row_count(rows);
    // Only a router gives tokens FP32, and it may need no more than the rank's own rows.
    const bool routes =
        out.dtype == DType::kFloat32 && experts_ && experts_->routes_own_rows(count);
    std::optional<Transfer> transfer = routes ? std::nullopt : collectives_->gather(stream_, in);
    if (product.adds) {
      const auto [matrix, adds] = collectives_->destination(count, buffers_.partial(), out);
      to = matrix;
      product.adds = adds;
      const bool experts_add = experts_ && experts_->awaits_combine() && !collectives_->experts();
      if (!transfer && !experts_add) transfer = collectives_->scatter();
    }
    Changes changes;
    if (adapts_ && product.adapted_layer >= 0) {
      const DeviceStep* step = steps_.device_step();
      changes = adapters_.launch(
          stream_, product, in,
          rows == Rows::kTokens ? &step->adapted_rows : &step->adapted_outputs, count.most);
    }
    launch_gemm(stream_, {product,
                          in,
                          to,
                          count.on_device,
                          count.most,
                          {},
                          transfer ? &*transfer : nullptr,
                          changes});
  }

  void attention(const Attention& layer, const Matrix& qkv, const Matrix* angles,
                 const Matrix& out) override {
    attention_->launch(stream_, steps_.device_step(), graph_, {layer, qkv, angles, out});
    passed_.count_layers(stream_, layer.frees);
  }

  void latent_attention(const LatentAttention& layer, const Matrix& queries, const Matrix& latents,
                        const Matrix& angles, const Matrix& out) override {
    latents_->launch(stream_, steps_.device_step(), graph_, {layer, queries, latents, angles, out});
    passed_.count_layers(stream_, 1);
  }

  void delta_rule(const DeltaRule& layer, const Matrix& inputs, const Matrix& gates,
                  const Matrix& out) override {
    delta_rules_.value().launch(stream_, steps_.device_step(), graph_, {layer, inputs, gates, out});
  }

  void share_columns(Rows rows, const Matrix& matrix) override {
    if (const DeviceGroup* group = collectives_->tensor()) {
      group->share(stream_, row_count(rows), matrix, DeviceGroup::Parts::kColumns);
    }
  }

  void send_on(const Matrix& residual) override {
    collectives_->send_on(stream_, row_count(Rows::kTokens), residual);
  }

  void take_over(const Matrix& residual) override {
    collectives_->take_over(stream_, row_count(Rows::kTokens), residual);
  }

  void route(Rows rows, const Routing& routing, const Matrix& logits) override {
    experts_->route(stream_, row_count(rows), routing, logits);
  }

  void dispatch(const Matrix& in, const Matrix& routed) override {
    experts_->dispatch(stream_, in, routed);
  }

  void combine(const Matrix& routed, const Matrix& residual) override {
    if (collectives_->experts() != nullptr) {
      collectives_->settle(stream_);
      experts_->combine(stream_, routed, residual, true);
      return collectives_->note_own_rows(stream_, experts_->rows(), residual);
    }
    const auto [to, adds] =
        collectives_->destination(experts_->rows(), buffers_.partial(), residual);
    if (!experts_->scatters()) return experts_->combine(stream_, routed, to, adds);
    experts_->scatter(stream_, routed, collectives_->scatter().value(), adds);
  }

  // Sampling stays out of the graphs, so that masks can come after the forward pass has begun.
  void sample(const Matrix& logits) override { logits_ = logits; }

  void write(const Matrix& matrix, std::span<const float> values) override {
    gpu_.bind();
    write_matrix(stream_, matrix, values);
  }

  std::vector<float> read(const Matrix& matrix, int rows) override {
    gpu_.bind();
    return read_matrix(stream_, matrix, rows);
  }

 private:
  Region& region_of(MemoryTag tag) { return tag == MemoryTag::kWeights ? weights_ : cache_; }

  static const PackedLinear& packed(const Linear& linear) {
    return static_cast<const PackedLinear&>(linear);
  }

  size_t taken_bytes(size_t free) const { return at_start_.free - std::min(free, at_start_.free); }

  PackedLinear& keep(const PackedLinear& loaded) {
    PackedLinear* last = linears_.empty() ? nullptr : &linears_.back();
    PackedLinear& weight = linears_.emplace_back(loaded);
    if (!weight.has_integers()) return weight;
    if (last != nullptr && last->has_integers() && last->experts + weight.experts == 0) {
      last->next = &weight;
    }
    forms_ = mix_bits(forms_ + linears_.size());
    return weight;
  }

  void copy_rows(Rows rows, const Matrix& in, const Matrix& out, const DeviceStep* gathers) {
    collectives_->make_whole(stream_);
    stream_.launch("copy_rows", {max_rows(rows), threads_for_row(out)},
                   CopyRowsParams{gathers, count_of(rows), in.data, out.data, in.stride, out.stride,
                                  out.cols});
  }

  void end_step() {
    if (logits_.data != nullptr && steps_.outputs() > 0) {
      stream_.launch(
          "sample", {steps_.outputs(), kSampleThreads},
          SampleParams{steps_.device_step(), static_cast<float*>(logits_.data), logits_.stride,
                       options_.vocabulary, slots_, steps_.device_masks()});
    }
    if (experts_) experts_->end_step(stream_);
    steps_.end(stream_);
  }

  WeightLoader& loader() {
    if (!loader_) loader_.emplace(options_.dtype, options_.threads, weights_, fixed_);
    return *loader_;
  }

  // Zeros again after the cache was released, unless another rank may have to reach it.
  std::byte* zeroed(size_t bytes) {
    gpu_.bind();
    Region& region = options_.peers.is_alone() ? cache_ : fixed_;
    std::byte* memory = region.allocate(bytes);
    stream_.clear(memory, bytes);
    return memory;
  }

  std::string typed(std::string_view kernel) const {
    return fmt::format("{}_{}", kernel, name_of(options_.dtype));
  }

  // In device memory.
  const int32_t* count_of(Rows rows) const {
    const DeviceStep* step = steps_.device_step();
    return rows == Rows::kTokens ? &step->row_count : &step->output_count;
  }

  int max_rows(Rows rows) const {
    return rows == Rows::kTokens ? graph_.rows : std::min(graph_.rows, options_.limits.outputs);
  }

  RowCount row_count(Rows rows) const {
    return {count_of(rows), max_rows(rows),
            rows == Rows::kTokens && options_.overlaps(graph_.rows)};
  }

  const Gpu& gpu_;
  BackendOptions options_;
  Gpu::Memory at_start_;
  Stream stream_;
  Region fixed_;
  Region weights_;
  Region cache_;
  std::optional<WeightLoader> loader_;  // Only while weights come in.
  std::deque<PackedLinear> linears_;
  std::deque<PackedExpansion> expansions_;
  // One of these two, from `start`.
  std::unique_ptr<PagedAttention> attention_;
  std::unique_ptr<PagedLatents> latents_;
  std::optional<DeltaRules> delta_rules_;
  std::unique_ptr<Experts> experts_;        // Null for a dense model.
  std::optional<Collectives> collectives_;  // From `start`.
  uint64_t forms_ = 0;  // A hash of the inputs' forms. Ranks trade rows only if theirs are alike.
  SlotState slots_{};
  Matrix logits_;  // Without data if `forward` does not sample.

  StepQueue steps_;
  LayerCounter passed_;
  LayerCounter passed_recurrent_;
  AttentionPlan plan_;
  AttentionPlan second_plan_;  // For a second KvShape.
  Adapters adapters_{options_};
  Buffers buffers_{options_, adapters_, gpu_.shape(),
                   [this](size_t bytes) { return zeroed(bytes); }};
  std::array<StepGraphs, 2> graphs_;  // For steps without adapters, and with.
  // Of the graph that is being captured.
  GraphShape graph_{};
  bool adapts_ = false;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<MeteredBackend> make_cuda_backend(const BackendOptions& options) {
  cuda::check_runnable(options, cuda::Gpu::use(options.gpu).kernels());
  return std::make_unique<cuda::CudaBackend>(options);
}

}  // namespace warploom
