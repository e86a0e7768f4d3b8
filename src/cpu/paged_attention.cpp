#include "cpu/paged_attention.h"

#include <algorithm>
#include <utility>

#include "base/math.h"
#include "cpu/tasks.h"
#include "cpu/weights.h"

namespace warploom::cpu {
namespace {

int widest_head(const CacheSpec& cache) {
  return std::ranges::max(cache.layers, {}, &KvShape::head_dim).head_dim;
}

}  // namespace

PagedAttention::PagedAttention(const BackendOptions& options, const Kernels& kernels,
                               ThreadPool& pool, Matrices& matrices)
    : options_(options),
      kernels_(kernels),
      pool_(pool),
      scratch_floats_(kAttentionScratchRows * round_up(widest_head(options.cache), kMaxPanelWidth)),
      scratch_(sizeof(float) * scratch_floats_ * pool.threads(), HostMemory::Pages::kSmall) {
  if (!options.cache.latent) return;
  const LatentShape& shape = *options.cache.latent;
  const int rows = options.query_heads * std::min(options.limits.rows, kMaxLinearRows);
  plain_queries_ = matrices.allocate(rows, shape.plain, kernels.input_dtype);
  absorbed_queries_ = matrices.allocate(rows, shape.rank, DType::kFloat32);
  mixed_latents_ = matrices.allocate(rows, shape.rank, kernels.input_dtype);
}

void PagedAttention::allocate_cache(int pages) {
  constexpr size_t kOverreadBytes = kMaxPanelWidth * sizeof(float);  // See kernels/attention.h.
  cache_ = HostMemory(options_.cache.page_bytes(options_.cache_dtype()) * pages + kOverreadBytes,
                      HostMemory::Pages::kSmall);
  const size_t page_bytes = options_.cache.page_bytes(options_.cache_dtype());
  for (std::byte* next = cache_.data(); const KvShape layer : options_.cache.layers) {
    const size_t bytes = options_.cache.layer_bytes(layer, options_.cache_dtype());
    layers_.push_back({next, page_bytes, {"", 1, layer.kv_heads, bytes / layer.kv_heads}});
    next += bytes;
  }
}

CacheMemory PagedAttention::memory(const std::string& format_name) const {
  CacheMemory named = layers_;
  for (LayerMemory& layer : named) layer.format.name = format_name;
  return named;
}

void PagedAttention::begin_step(const Step& step, std::span<const Place> places) {
  step_ = &step;
  places_ = places;
  planned_heads_ = 0;
}

// Blocks as large as leaves every thread one. They go by row, as other operations' tasks do.
void PagedAttention::plan(Range rows, int kv_heads) {
  const int query_heads = options_.query_heads;
  planned_heads_ = kv_heads;
  const int group = query_heads / kv_heads;
  const int size =
      std::min(kMaxQueries, ceil_div((rows.end - rows.begin) * query_heads, pool_.threads()));
  plan_.clear();
  for (const StepSequence& sequence : step_->sequences) {
    const int first = std::max(rows.begin - sequence.first_row, 0) * group;
    const int end = std::min(rows.end - sequence.first_row, sequence.rows) * group;
    for (int begin = first; begin < end; begin += size) {
      for (int head = 0; head < kv_heads; ++head) {
        plan_.push_back({&sequence, head, {begin, std::min(begin + size, end)}});
      }
    }
  }
}

LayerPages PagedAttention::pages_of(int layer) const {
  return {layers_[layer].data, layers_[layer].page_stride, step_->pages.data()};
}

template <typename Kernel, typename Call>
void PagedAttention::run_plan(Kernel kernel, const Call& call) {
  pool_.run(static_cast<int>(plan_.size()), [&](int index, int thread) {
    kernel(call, plan_[index], plan_[(index + 1) % plan_.size()],
           reinterpret_cast<float*>(scratch_.data()) + ptrdiff_t{scratch_floats_} * thread);
  });
}

void PagedAttention::attend(const Attention& layer, const Matrix& qkv, const Matrix* angles,
                            const Matrix& out) {
  const AttentionCall call{.layer = layer,
                           .qkv = qkv,
                           .angles = angles,
                           .out = out,
                           .query_heads = options_.query_heads,
                           .kv_heads = options_.cache.layers[layer.layer].kv_heads,
                           .head_dim = options_.cache.layers[layer.layer].head_dim,
                           .pages = pages_of(layer.layer)};
  const auto rows = static_cast<int>(places_.size());
  if (planned_heads_ != call.kv_heads) plan({0, rows}, call.kv_heads);
  for_each_row(pool_, layer.stores ? rows : 0, 1, [&](int row) {
    for (int head = 0; head < call.kv_heads; ++head) {
      kernels_.store(call, *places_[row].sequence, row, head);
    }
  });
  run_plan(kernels_.attend, call);
}

// The absorbed form: a head's key projection turns its plain query into one for the latents, and
// its value projection turns the weighted sum of latents into its result. Those queries and sums
// are wide, so only as many rows at a time have them as one product takes.
void PagedAttention::attend(const LatentAttention& layer, const Matrix& queries,
                            const Matrix& latents, const Matrix& angles, const Matrix& out) {
  const LatentShape& shape = *options_.cache.latent;
  const auto& expansion = static_cast<const PackedExpansion&>(*layer.expansion);
  const auto rows = static_cast<int>(places_.size());
  LatentCall call{.layer = layer,
                  .shape = shape,
                  .queries = queries,
                  .latents = latents,
                  .angles = angles,
                  .absorbed = absorbed_queries_,
                  .mixed = mixed_latents_,
                  .heads = options_.query_heads,
                  .pages = pages_of(layer.layer)};
  for_each_row(pool_, rows, 4,
               [&](int row) { kernels_.store_latent(call, *places_[row].sequence, row); });

  const int blocks = ceil_div(rows, kMaxLinearRows);
  for (int block = 0; block < blocks; ++block) {
    call.rows = part_of(rows, blocks, block);
    const int first = call.rows.begin;
    const int count = call.rows.end - first;
    const auto project = [&](const PackedLinear& weight, const Matrix& from, const Matrix& to) {
      kernels_.linear(weight, from, to, {0, count}, {0, weight.panels});
    };
    pool_.run(call.heads, [&](int head, int) {
      const Matrix plain = rows_from(plain_queries_, head * count);
      for (int row = 0; row < count; ++row) {
        const float* query = row_floats(queries, first + row) + head * (shape.plain + shape.rotary);
        kernels_.normalize_row({}, query, plain, row);
      }
      project(*expansion.keys[head], plain, rows_from(absorbed_queries_, head * count));
    });
    plan(call.rows, 1);
    run_plan(kernels_.attend_latent, call);
    pool_.run(call.heads, [&](int head, int) {
      project(*expansion.values[head], rows_from(mixed_latents_, head * count),
              rows_from(out, first).columns(head * shape.value, shape.value));
    });
  }
}

}  // namespace warploom::cpu
