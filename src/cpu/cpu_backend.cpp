// Cuts each operation into tasks for the thread pool. One task owns each output and sums it in a
// fixed order, so neither the cut nor the number of threads changes a bit.
#include "cpu/cpu_backend.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/math.h"
#include "base/os.h"
#include "base/thread_pool.h"
#include "cpu/kernels.h"
#include "cpu/matrices.h"
#include "cpu/sampler.h"
#include "cpu/weights.h"

namespace warploom {
namespace cpu {
namespace {

// Part `index` of [0, count) in `parts` nearly equal parts.
Range part_of(int count, int parts, int index) {
  const auto edge = [&](int i) { return static_cast<int>(int64_t{count} * i / parts); };
  return {edge(index), edge(index + 1)};
}

float* row_floats(const Matrix& matrix, int row) {
  return static_cast<float*>(matrix.data) + ptrdiff_t{matrix.stride} * row;
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(const BackendOptions& options, const InstructionSet& instructions)
      : options_(options),
        title_(instructions.title),
        kernels_(instructions.make_kernels(options, instructions.extensions)),
        memory_bytes_(available_memory_bytes()),
        pool_(options.threads),
        weights_(options.dtype, kernels_),
        matrices_(kernels_),
        sampler_(options, kernels_),
        scratch_floats_(kAttentionScratchRows * round_up(options.cache.head_dim, kMaxPanelWidth)),
        scratch_(sizeof(float) * scratch_floats_ * pool_.threads(), HostMemory::Pages::kSmall) {}

  std::string description() const override {
    return fmt::format("CPU, {}, {} thread{}", title_, pool_.threads(),
                       pool_.threads() == 1 ? "" : "s");
  }

  size_t free_bytes() const override {
    const size_t taken = weights_.bytes() + matrices_.bytes() + sampler_.bytes() + cache_.size();
    return memory_bytes_ - std::min(memory_bytes_, taken);
  }

  const Linear& pack(const LinearSource& source) override { return weights_.pack(source, pool_); }

  const float* pack_floats(std::span<const float> values) override {
    return weights_.pack_floats(values);
  }

  Matrix allocate(Rows rows, int cols, Role role) override {
    const DType dtype = role == Role::kLinearInput ? kernels_.input_dtype : DType::kFloat32;
    const int capacity = rows == Rows::kTokens ? options_.limits.rows : options_.limits.outputs;
    return matrices_.allocate(capacity, cols, dtype);
  }

  Matrix input_for(const Linear& reader, const Matrix& matrix, Writer writer) override {
    if (reader.quantization == Quantization::kNone) return matrix;
    return matrices_.with_codes(matrix, reader.quantization, input_scaling(reader, writer));
  }

  void start(int pages, std::function<void()> forward) override {
    forward_ = std::move(forward);
    constexpr size_t kOverreadBytes = kMaxPanelWidth * sizeof(float);  // See kernels/attention.h.
    cache_ = HostMemory(options_.cache.page_bytes(options_.cache_dtype()) * pages + kOverreadBytes,
                        HostMemory::Pages::kSmall);
  }

  int steps_in_flight() const override { return 1; }

  void submit(const Step& step) override {
    if (deferred_) throw Error("a step was submitted while another waits for its masks");
    step_ = &step;
    places_.clear();
    for (const StepSequence& sequence : step.sequences) {
      for (int i = 0; i < sequence.rows; ++i) {
        places_.push_back({&sequence, sequence.first_position + i});
      }
    }
    plan_attention();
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

  void embed(const Linear& tokens, const Linear* positions, const Matrix& out) override {
    for_each_row(Rows::kTokens, 1, [&](int row, int) {
      const Place& place = places_[row];
      TokenId token = step_->tokens[row];
      if (token == kTokenFromSlot) token = sampler_.last_token(place.sequence->slot);
      float* to = row_floats(out, row);
      std::fill_n(to, out.cols, 0.0F);
      weights_.add_row(packed(tokens), token, to);
      if (positions != nullptr) weights_.add_row(packed(*positions), place.position, to);
    });
  }

  void rotary_angles(const Rotary& rotary, const Matrix& angles) override {
    const int half = angles.cols / 2;
    for_each_row(Rows::kTokens, 4, [&](int row, int) {
      float* to = row_floats(angles, row);
      for (int i = 0; i < half; ++i) {
        const float angle = static_cast<float>(places_[row].position) * rotary.frequencies[i];
        to[i] = std::cos(angle) * rotary.scale;
        to[half + i] = std::sin(angle) * rotary.scale;
      }
    });
  }

  void gather(const Matrix& tokens, const Matrix& outputs) override {
    for_each_row(Rows::kOutputs, 4, [&](int row, int) {
      std::copy_n(row_floats(tokens, step_->outputs[row].row), tokens.cols,
                  row_floats(outputs, row));
    });
  }

  void normalize(Rows rows, const Norm& norm, const Matrix& in, const Matrix& out) override {
    for_each_row(rows, 4, [&](int row, int) {
      kernels_.normalize_row(norm, row_floats(in, row), out, row);
      if (out.codes.data != nullptr) kernels_.quantize_row(out, row);
    });
  }

  void linear(Rows rows, const Linear& linear, const Matrix& in, const Matrix& out) override {
    const PackedLinear& weight = packed(linear);
    const int count = count_of(rows);
    if (count == 0) return;
    // A thread's tasks are one stream of weights. It has several, so that the others can make up
    // for a slow thread.
    constexpr int64_t kTaskProducts = int64_t{512} << 10;
    constexpr int kRowsForFree = 8;  // Up to here, reading the weights takes longer than the sums.
    const int64_t products =
        int64_t{2} * kernels_.lanes * weight.panels * weight.depth * std::max(count, kRowsForFree);
    const auto rounds = std::clamp<int64_t>(products / kTaskProducts / pool_.threads(), 1, 16);
    const int blocks = ceil_div(count, kMaxLinearRows);
    const int parts =
        std::min(weight.panels, ceil_div(static_cast<int>(rounds), blocks) * pool_.threads());
    const LinearKernel kernel = kernel_for(weight.quantization);
    pool_.run(blocks * parts, [&](int task, int) {
      kernel(weight, in, out, part_of(count, blocks, task / parts),
             part_of(weight.panels, parts, task % parts));
    });
    quantize(rows, out);
  }

  void attention(const Attention& layer, const Matrix& qkv, const Matrix* angles,
                 const Matrix& out) override {
    const CacheSpec& spec = options_.cache;
    const size_t page_bytes = spec.page_bytes(options_.cache_dtype());
    const AttentionCall call{.layer = layer,
                             .qkv = qkv,
                             .angles = angles,
                             .out = out,
                             .query_heads = options_.query_heads,
                             .kv_heads = spec.kv_heads,
                             .head_dim = spec.head_dim,
                             .cache = cache_.data() + page_bytes / spec.layers * layer.layer,
                             .page_bytes = page_bytes,
                             .pages = step_->pages.data()};
    for_each_row(Rows::kTokens, 1, [&](int row, int) {
      for (int head = 0; head < spec.kv_heads; ++head) {
        kernels_.store(call, *places_[row].sequence, row, head);
      }
    });
    pool_.run(static_cast<int>(plan_.size()), [&](int index, int thread) {
      kernels_.attend(call, plan_[index], plan_[(index + 1) % plan_.size()], scratch(thread));
    });
    quantize(Rows::kTokens, out);
  }

  void sample(const Matrix& logits) override { logits_ = logits; }

  void write(const Matrix& matrix, std::span<const float> values) override {
    matrices_.write(matrix, values);
  }

  std::vector<float> read(const Matrix& matrix, int rows) override {
    return matrices_.read(matrix, rows);
  }

 private:
  // Where a row of the step belongs.
  struct Place {
    const StepSequence* sequence;
    int position;
  };

  static const PackedLinear& packed(const Linear& linear) {
    return static_cast<const PackedLinear&>(linear);
  }

  LinearKernel kernel_for(Quantization quantization) const {
    if (quantization == Quantization::kNone) return kernels_.linear;
    return quantization == Quantization::kFloat8 ? kernels_.linear_float8 : kernels_.linear_int8;
  }

  int count_of(Rows rows) const {
    return static_cast<int>(rows == Rows::kTokens ? places_.size() : step_->outputs.size());
  }

  // Calls body(row, thread) for every row. A task takes at least `min_rows` neighbouring rows.
  template <typename Body>
  void for_each_row(Rows rows, int min_rows, const Body& body) {
    const int count = count_of(rows);
    const int tasks = std::min(ceil_div(count, min_rows), 2 * pool_.threads());
    pool_.run(tasks, [&](int task, int thread) {
      const Range range = part_of(count, tasks, task);
      for (int row = range.begin; row < range.end; ++row) body(row, thread);
    });
  }

  // A pass of its own, for writers whose tasks own less than a block of a row.
  void quantize(Rows rows, const Matrix& matrix) {
    if (matrix.codes.data == nullptr) return;
    for_each_row(rows, 4, [&](int row, int) { kernels_.quantize_row(matrix, row); });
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

  // Once a step: blocks as large as leaves every thread one. They go by row, as other operations'
  // tasks do.
  void plan_attention() {
    const int query_heads = options_.query_heads;
    const int kv_heads = options_.cache.kv_heads;
    const int group = query_heads / kv_heads;
    const int size =
        std::min(kMaxQueries, ceil_div(count_of(Rows::kTokens) * query_heads, pool_.threads()));
    plan_.clear();
    for (const StepSequence& sequence : step_->sequences) {
      const int queries = sequence.rows * group;
      for (int begin = 0; begin < queries; begin += size) {
        for (int head = 0; head < kv_heads; ++head) {
          plan_.push_back({&sequence, head, {begin, std::min(begin + size, queries)}});
        }
      }
    }
  }

  float* scratch(int thread) const {
    return reinterpret_cast<float*>(scratch_.data()) + ptrdiff_t{scratch_floats_} * thread;
  }

  BackendOptions options_;
  std::string_view title_;
  Kernels kernels_;
  size_t memory_bytes_;  // What was available before the first weight.
  ThreadPool pool_;
  Weights weights_;
  Matrices matrices_;
  Sampler sampler_;
  std::function<void()> forward_;

  // On small pages, so that only what steps touch becomes resident.
  HostMemory cache_;
  int scratch_floats_;  // For each thread; whole cache lines.
  HostMemory scratch_;

  // Valid inside `submit`.
  const Step* step_ = nullptr;
  std::vector<Place> places_;
  std::vector<QueryBlock> plan_;

  Matrix logits_;                 // Without data if `forward` does not sample.
  std::optional<Step> deferred_;  // The last step, until it has its masks.
  std::deque<std::vector<SampleResult>> unread_;
  std::vector<SampleResult> results_;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> make_cpu_backend(const BackendOptions& options) {
  if (options.threads < 1) throw InputError("--threads is {}; give at least 1", options.threads);
  return std::make_unique<cpu::CpuBackend>(options, cpu::choose_instruction_set());
}

}  // namespace warploom
