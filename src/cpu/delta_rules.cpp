#include "cpu/delta_rules.h"

#include <algorithm>

#include "base/math.h"

namespace warploom::cpu {

void DeltaRules::allocate(int states) {
  states_ = HostMemory(cache_.state_bytes() * states, HostMemory::Pages::kSmall);
  scratch_ =
      HostMemory(sizeof(float) * scratch_floats() * pool_.threads(), HostMemory::Pages::kSmall);
}

size_t DeltaRules::scratch_floats() const {
  const DeltaShape& shape = cache_.delta;
  return round_up(shape.head_floats() + shape.head_channels() + shape.value_dim, kMaxPanelWidth);
}

float* DeltaRules::head_of(StateId state, int layer, int key_head) const {
  const DeltaShape& shape = cache_.delta;
  return reinterpret_cast<float*>(states_.data() + cache_.state_bytes() * state +
                                  shape.head_bytes() * (layer * shape.key_heads + key_head));
}

CacheMemory DeltaRules::memory(const std::string& format_name) const {
  CacheMemory layers;
  for (int layer = 0; layer < cache_.recurrent_layers; ++layer) {
    layers.push_back({reinterpret_cast<std::byte*>(head_of(0, layer, 0)),
                      cache_.state_bytes(),
                      {format_name, 1, cache_.delta.key_heads, cache_.delta.head_bytes()}});
  }
  return layers;
}

void DeltaRules::run(const Step& step, const DeltaRule& layer, const Matrix& inputs,
                     const Matrix& gates, const Matrix& out) {
  const DeltaShape& shape = cache_.delta;
  const DeltaCall call{layer, shape, inputs, gates, out};
  const int floats = shape.head_floats();
  pool_.run(static_cast<int>(step.sequences.size()) * shape.key_heads, [&](int task, int thread) {
    const int head = task % shape.key_heads;
    const StepSequence& sequence = step.sequences[task / shape.key_heads];
    const StateUse& use = step.states[task / shape.key_heads];
    const auto place_of = [&](StateId state) { return head_of(state, layer.layer, head); };
    float* spare = reinterpret_cast<float*>(scratch_.data()) + scratch_floats() * thread;

    float* state = place_of(use.kept.state);
    if (use.from == kNoState) {
      std::fill_n(state, floats, 0.0F);
    } else if (use.from != use.kept.state) {
      std::copy_n(place_of(use.from), floats, state);
    }
    for (int row = 0; row < sequence.rows; ++row) {
      if (row == use.kept.rows) state = std::copy_n(state, floats, spare) - floats;
      kernels_.delta_step(call, sequence.first_row + row, head, state, spare + floats);
      if (use.snapshot.state != kNoState && row + 1 == use.snapshot.rows) {
        std::copy_n(state, floats, place_of(use.snapshot.state));
      }
    }
  });
}

}  // namespace warploom::cpu
