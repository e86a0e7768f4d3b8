#include "cuda/delta_rules.h"

#include <algorithm>

#include "base/error.h"
#include "cuda/gpu.h"
#include "cuda/kernels/delta.h"
#include "cuda/matrices.h"

namespace warploom::cuda {

void DeltaRules::check(const DeltaShape& shape) {
  if (shape.key_dim != kDeltaDim || shape.value_dim != kDeltaDim || shape.taps != kDeltaTaps) {
    throw InputError(
        "the GPU takes a linear_key_head_dim, linear_value_head_dim and linear_conv_kernel_dim of "
        "{}, {} and {}, not {}, {} and {}; pass --device cpu",
        kDeltaDim, kDeltaDim, kDeltaTaps, shape.key_dim, shape.value_dim, shape.taps);
  }
  if (shape.group() > kMaxDeltaGroup) {
    throw InputError(
        "the GPU takes up to {} linear_num_value_heads for each key head, not {}; pass --device "
        "cpu",
        kMaxDeltaGroup, shape.group());
  }
}

size_t DeltaRules::scratch_bytes(const BackendOptions& options) {
  const DeltaShape& shape = options.cache.delta;
  return size_t{kDeltaRecordBytes} * options.limits.rows * (shape.key_heads + shape.value_heads);
}

DeltaRules::DeltaRules(Stream& stream, const BackendOptions& options, int states, Region& region)
    : options_(options),
      states_(region.allocate(options.cache.state_bytes() * states)),
      records_(region.allocate(scratch_bytes(options))) {
  // A small group leaves some bytes of a state unused, and they are copied with it.
  stream.clear(states_, options.cache.state_bytes() * states);
}

std::byte* DeltaRules::states_of(int layer) const {
  const DeltaShape& shape = options_.cache.delta;
  return states_ + shape.head_bytes() * shape.key_heads * layer;
}

CacheMemory DeltaRules::memory() const {
  const CacheSpec& cache = options_.cache;
  CacheMemory layers;
  for (int layer = 0; layer < cache.recurrent_layers; ++layer) {
    layers.push_back({states_of(layer),
                      cache.state_bytes(),
                      {"GPU", 1, cache.delta.key_heads, cache.delta.head_bytes()}});
  }
  return layers;
}

void DeltaRules::launch(Stream& stream, const DeviceStep* step, GraphShape graph,
                        const DeltaCall& call) const {
  const auto& [layer, inputs, gates, out] = call;
  const DeltaShape& shape = options_.cache.delta;
  auto* key_records = reinterpret_cast<DeltaKeyRecord*>(records_);
  const DeltaParams params{.step = step,
                           .shape = shape,
                           .layer = layer,
                           .inputs = static_cast<const uint16_t*>(inputs.data),
                           .gates = static_cast<const uint16_t*>(gates.data),
                           .out = static_cast<uint16_t*>(out.data),
                           .input_stride = inputs.stride,
                           .gate_stride = gates.stride,
                           .out_stride = out.stride,
                           .record_rows = options_.limits.rows,
                           .key_records = key_records,
                           .value_records = reinterpret_cast<DeltaValueRecord*>(
                               key_records + ptrdiff_t{shape.key_heads} * options_.limits.rows),
                           .states = states_of(layer.layer),
                           .state_stride = options_.cache.state_bytes()};
  const auto typed = [&](std::string_view kernel) {
    return fmt::format("{}_{}", kernel, name_of(options_.dtype));
  };
  const auto blocks = [](int items, int resident) {
    return std::min(items, resident * Gpu::use().multiprocessors());
  };
  const int sequences = std::min(graph.rows, options_.limits.slots);

  if (!graph.decodes_alone) {
    const int chunks = sequences + graph.rows / kPageTokens;
    stream.launch(typed("delta_prepare"),
                  {blocks(chunks * shape.key_heads, kDeltaResidentBlocks), kDeltaThreads,
                   sizeof(DeltaPrepareShared)},
                  params);
    const bool is_portable = Gpu::use().kernels().are_portable;
    stream.launch(
        "delta_scan",
        {blocks(sequences * shape.value_heads * kDeltaScanBlocks, 1), kDeltaScanThreads,
         static_cast<int>(is_portable ? sizeof(DeltaScanPortableShared) : sizeof(DeltaScanShared))},
        params);
    stream.launch(typed("delta_finish"),
                  {blocks(chunks * shape.value_heads, kDeltaFinishResidentBlocks), kDeltaThreads},
                  params);
  }
  stream.launch(typed("delta_recur"),
                {blocks(sequences * shape.value_heads, kDeltaResidentBlocks), kDeltaThreads},
                params);
  if (out.codes.data != nullptr) launch_quantize(stream, &step->row_count, graph.rows, out);
}

}  // namespace warploom::cuda
