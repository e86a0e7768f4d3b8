#include "cuda/cuda_backend.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <limits>
#include <map>
#include <numbers>

#include "base/error.h"
#include "cuda/attention_plan.h"
#include "cuda/gemm.h"
#include "cuda/gpu.h"
#include "cuda/kernels/attention.h"
#include "cuda/kernels/rows.h"
#include "cuda/kernels/sample.h"
#include "cuda/matrices.h"
#include "cuda/profiler_range.h"
#include "cuda/step_queue.h"

namespace warploom {
namespace cuda {
namespace {

constexpr int kStrideMultiple = 64;                // Rows start on 128 bytes.
constexpr size_t kGraphBytes = size_t{128} << 20;  // Kept free for graphs and attention's parts.

// Kernels read the true row count from the device, so a graph's own only sizes its grids and tiles.
int next_graph_rows(int rows) {
  if (rows == 0) return 1;
  if (rows < 128) return std::max(8, 2 * rows);
  return rows + (rows < 1024 ? 128 : static_cast<int>(std::bit_floor(unsigned(rows)) / 2));
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const BackendOptions& options)
      : gpu_(Gpu::use()),
        options_(options),
        at_start_(gpu_.memory()),
        loader_(std::make_unique<WeightLoader>(options.dtype, options.threads)),
        steps_(options.limits, options.vocabulary) {
    const size_t slots = options.limits.slots;
    const int stride = round_up(options.vocabulary, kStrideMultiple);
    slots_ = {zeroed<TokenId>(slots), zeroed<TokenCount>(slots * stride), stride};
  }

  ~CudaBackend() override {
    try {
      Gpu::use();
      stream_.synchronize();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a failed step has reported it.
    }
  }

  std::string description() const override { return gpu_.name(); }

  size_t free_bytes() const override {
    const size_t free = gpu_.memory().free;
    const auto budget =
        static_cast<size_t>(options_.memory_fraction * static_cast<double>(at_start_.total));
    const size_t taken = at_start_.free - std::min(free, at_start_.free);
    const size_t left = std::min(free, budget - std::min(taken, budget));
    return left - std::min(kGraphBytes, left);
  }

  const Linear& pack(const LinearSource& source) override {
    Gpu::use();
    return linears_.emplace_back(loader_->load(source));
  }

  const float* pack_floats(std::span<const float> values) override {
    Gpu::use();
    return reinterpret_cast<const float*>(memory_.emplace_back(loader_->load(values)).get());
  }

  Matrix allocate(Rows rows, int cols, Role role) override {
    Matrix matrix{.dtype = role == Role::kFloat32 ? DType::kFloat32 : options_.dtype,
                  .rows = rows == Rows::kTokens ? options_.limits.rows : options_.limits.outputs,
                  .cols = cols,
                  .stride = round_up(cols, kStrideMultiple)};
    matrix.data = zeroed<std::byte>(size_of(matrix.dtype) * matrix.rows * matrix.stride);
    return matrix;
  }

  Matrix input_for(const Linear& reader, const Matrix& matrix, Writer writer) override {
    Matrix input = matrix;
    if (reader.quantization == Quantization::kNone) return input;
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

  void start(int pages, std::function<void()> forward) override {
    Gpu::use();
    loader_.reset();
    stream_.load("reset_slots");
    stream_.load("sample");
    cache_ = allocate_device(pages * options_.cache.page_bytes(options_.cache_dtype()));
    const size_t parts = size_t{kMaxParts} * options_.cache.kv_heads;
    parts_ = zeroed<float>(parts * group() * part_floats(options_.cache.head_dim));
    arrivals_ = zeroed<int32_t>(parts);
    while (graph_rows_ < options_.limits.rows) {
      graph_rows_ = std::min(next_graph_rows(graph_rows_), options_.limits.rows);
      graphs_[graph_rows_] = stream_.capture(forward);
    }
    stream_.synchronize();
  }

  int steps_in_flight() const override { return 2; }

  void submit(const Step& step) override {
    const ProfilerRange range("warploom: submit step");
    Gpu::use();
    const auto graph = graphs_.lower_bound(static_cast<int>(step.tokens.size()));
    if (graph == graphs_.end()) throw Error("a step of {} rows is too large", step.tokens.size());

    plan_attention(step, {group(), options_.cache.kv_heads, gpu_.multiprocessors()}, items_);
    steps_.begin(stream_, step, items_);
    if (!step.resets.empty()) {
      stream_.launch("reset_slots", {static_cast<int>(step.resets.size()), kSampleThreads},
                     ResetSlotsParams{steps_.device_step(), slots_});
    }
    stream_.replay(graph->second);
    if (step.masks == 0) end_step();
  }

  void sample_masked(std::span<const MaskWord> masks) override {
    const ProfilerRange range("warploom: sample masked step");
    Gpu::use();
    steps_.upload_masks(stream_, masks);
    end_step();
  }

  std::span<const SampleResult> wait() override {
    const ProfilerRange range("warploom: wait for step");
    Gpu::use();
    return steps_.wait();
  }

  void embed(const Linear& tokens, const Linear* positions, const Matrix& out) override {
    stream_.launch(typed("embed"), {graph_rows_, threads_for_row(out)},
                   EmbedParams{steps_.device_step(), slots_.tokens, packed(tokens).weight.get(),
                               positions != nullptr ? packed(*positions).weight.get() : nullptr,
                               out.data, packed(tokens).stride, out.stride, out.cols});
  }

  void rotary_angles(const Rotary& rotary, const Matrix& angles) override {
    stream_.launch(
        "rotary_angles", {graph_rows_, angles.cols / 2},
        RotaryAnglesParams{steps_.device_step(), rotary.frequencies,
                           static_cast<float*>(angles.data), angles.stride, rotary.scale});
  }

  void add_norm(Rows rows, const Norm& norm, const Matrix& residual, const Matrix* branch,
                const Matrix& out) override {
    stream_.launch(typed("add_norm"), {max_rows(rows), threads_for_row(out)},
                   AddNormParams{.step = steps_.device_step(),
                                 .residual = residual.data,
                                 .branch = branch != nullptr ? branch->data : nullptr,
                                 .out = out.data,
                                 .codes = codes_of(out),
                                 .weight = norm.weight,
                                 .bias = norm.bias,
                                 .stride = out.stride,
                                 .width = out.cols,
                                 .epsilon = norm.epsilon,
                                 .subtract_mean = norm.kind == Norm::Kind::kLayer,
                                 .gather_outputs = rows == Rows::kOutputs});
  }

  void linear(Rows rows, const Linear& weight, const Matrix& in, const Matrix& out) override {
    const DeviceStep* step = steps_.device_step();
    const Product product{packed(weight), in, out,
                          rows == Rows::kTokens ? &step->row_count : &step->output_count,
                          max_rows(rows)};
    launch_gemm(stream_, product, plan_gemm(product.shape(), gpu_.multiprocessors()));
  }

  void attention(const Attention& layer, const Matrix& qkv, const Matrix* angles,
                 const Matrix& out) override {
    const CacheSpec& spec = options_.cache;
    const auto page_bytes = static_cast<int64_t>(spec.page_bytes(options_.cache_dtype()));
    const CacheView cache{
        reinterpret_cast<char*>(cache_.get()) + page_bytes / spec.layers * layer.layer, page_bytes,
        spec.kv_heads};
    const auto transform = [&](const Norm& norm) {
      return HeadTransform{norm.weight, norm.epsilon,
                           angles != nullptr ? static_cast<const float*>(angles->data) : nullptr,
                           angles != nullptr ? angles->stride : 0};
    };
    const std::string form =
        typed(fmt::format("{}{}", spec.head_dim, options_.float8_cache ? "_fp8" : ""));
    stream_.launch("store_kv_" + form, {graph_rows_, kStoreKvThreads},
                   StoreKvParams{steps_.device_step(), qkv.data, qkv.stride, options_.query_heads,
                                 transform(layer.key_norm), cache});
    stream_.launch(
        "attend_" + form,
        {gpu_.multiprocessors(), kAttentionThreads, attention_shared_bytes(spec.head_dim)},
        AttendParams{
            .step = steps_.device_step(),
            .qkv = qkv.data,
            .out = out.data,
            .codes = codes_of(out),
            .parts = parts_,
            .arrivals = arrivals_,
            .qkv_stride = qkv.stride,
            .out_stride = out.stride,
            .group = group(),
            .window = layer.window > 0 ? layer.window : std::numeric_limits<int32_t>::max(),
            .scale_log2 = layer.scale * std::numbers::log2e_v<float>,
            .queries = transform(layer.query_norm),
            .cache = cache});
    // A narrower head is only part of a block.
    if (out.codes.data != nullptr && spec.head_dim != kFloat8Block) {
      launch_quantize(stream_, &steps_.device_step()->row_count, graph_rows_, out);
    }
  }

  // Sampling stays out of the graphs, so that masks can come after the forward pass has begun.
  void sample(const Matrix& logits) override { logits_ = logits; }

  void write(const Matrix& matrix, std::span<const float> values) override {
    Gpu::use();
    write_matrix(stream_, matrix, values);
  }

  std::vector<float> read(const Matrix& matrix, int rows) override {
    Gpu::use();
    return read_matrix(stream_, matrix, rows);
  }

 private:
  static const PackedLinear& packed(const Linear& linear) {
    return static_cast<const PackedLinear&>(linear);
  }

  static int threads_for_row(const Matrix& matrix) {
    if (matrix.cols > kMaxRowWidth) {
      throw InputError("the GPU takes a hidden size up to {}, not {}; pass --device cpu",
                       kMaxRowWidth, matrix.cols);
    }
    return row_threads(matrix.cols);
  }

  void end_step() {
    if (logits_.data != nullptr && steps_.outputs() > 0) {
      stream_.launch(
          "sample", {steps_.outputs(), kSampleThreads},
          SampleParams{steps_.device_step(), static_cast<float*>(logits_.data), logits_.stride,
                       options_.vocabulary, slots_, steps_.device_masks()});
    }
    steps_.end(stream_);
  }

  template <typename T>
  T* zeroed(size_t count) {
    Gpu::use();
    std::byte* memory = memory_.emplace_back(allocate_device(count * sizeof(T))).get();
    stream_.clear(memory, count * sizeof(T));
    return reinterpret_cast<T*>(memory);
  }

  std::string typed(std::string_view kernel) const {
    return fmt::format("{}_{}", kernel, name_of(options_.dtype));
  }

  int group() const { return options_.query_heads / options_.cache.kv_heads; }

  int max_rows(Rows rows) const {
    return rows == Rows::kTokens ? graph_rows_ : std::min(graph_rows_, options_.limits.outputs);
  }

  const Gpu& gpu_;
  BackendOptions options_;
  Gpu::Memory at_start_;
  Stream stream_;
  std::unique_ptr<WeightLoader> loader_;  // Until `start`.
  std::deque<PackedLinear> linears_;
  std::vector<DeviceMemory> memory_;
  std::map<const void*, Codes> codes_;  // By the data of their matrix.
  DeviceMemory cache_;
  SlotState slots_{};
  Matrix logits_;  // Without data if `forward` does not sample.
  float* parts_ = nullptr;
  int32_t* arrivals_ = nullptr;

  StepQueue steps_;
  std::vector<AttentionItem> items_;
  std::map<int, Graph> graphs_;  // By the most rows that each takes.
  int graph_rows_ = 0;           // Of the graph being captured.
};

}  // namespace
}  // namespace cuda

std::optional<std::string> cuda_unavailable() {
  try {
    cuda::Gpu::use();
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

std::unique_ptr<Backend> make_cuda_backend(const BackendOptions& options) {
  const CacheSpec& cache = options.cache;
  if (options.dtype == DType::kFloat32) {
    throw InputError("the GPU does not run float32; pass --dtype bfloat16 or --device cpu");
  }
  if (cache.head_dim != 64 && cache.head_dim != 128) {
    throw InputError("the GPU takes a head_dim of 64 or 128, not {}; pass --device cpu",
                     cache.head_dim);
  }
  if (options.query_heads > cuda::kMaxGroup * cache.kv_heads) {
    throw InputError(
        "the GPU takes up to {} query heads for each KV head, not {}; pass --device cpu",
        cuda::kMaxGroup, options.query_heads / cache.kv_heads);
  }
  return std::make_unique<cuda::CudaBackend>(options);
}

}  // namespace warploom
