// What a model keeps of a sequence: pages of keys and values, and perhaps a recurrent state.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "backend/delta_rule.h"
#include "backend/step.h"
#include "base/math.h"

namespace warploom {

struct KvShape {
  int kv_heads = 0;
  int head_dim = 0;

  bool operator==(const KvShape&) const = default;
};

// Latent attention caches `rank + rotary` values of a token: a latent, and one rotary key that all
// heads share. Each head's plain key and its value are projections of the latent.
struct LatentShape {
  int rank = 0;
  int rotary = 0;
  int plain = 0;
  int value = 0;

  bool operator==(const LatentShape&) const = default;
};

inline constexpr int kGpuHeadMultiple = 64;

struct CacheSpec {
  CacheSpec() = default;
  CacheSpec(int count, int kv_heads, int head_dim, std::optional<LatentShape> latent_shape = {})
      : layers(count, {kv_heads, head_dim}), latent(latent_shape) {}

  std::vector<KvShape> layers;        // Those that store keys. They have one shape, or two.
  std::optional<LatentShape> latent;  // Then there is one KV head, of `rank + rotary`, and no FP8.
  int head_multiple = 1;              // The back end pads each head to a multiple of this.
  int recurrent_layers = 0;
  DeltaShape delta;

  int layer_count() const { return static_cast<int>(layers.size()); }

  size_t layer_bytes(KvShape layer, DType dtype) const {  // Of a page.
    if (latent) return cached_head_bytes(layer.head_dim, dtype);
    return size_t{2} * layer.kv_heads *
           cached_head_bytes(round_up(layer.head_dim, head_multiple), dtype);
  }
  size_t page_bytes(DType dtype) const {
    size_t bytes = 0;
    for (const KvShape layer : layers) bytes += layer_bytes(layer, dtype);
    return bytes;
  }
  size_t state_bytes() const {
    return recurrent_layers > 0 ? delta.head_bytes() * delta.key_heads * recurrent_layers : 0;
  }
};

}  // namespace warploom
