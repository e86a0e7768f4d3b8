#include "layers/packer.h"

#include <utility>
#include <vector>

#include "checkpoint/rounding.h"

namespace warploom {
namespace {

Stack up_stack(const MlpSpec& mlp) { return mlp.gate ? Stack{*mlp.gate, mlp.up} : Stack{mlp.up}; }

Quantization held_as(const MatrixSource& weight, Quantization converts, bool keeps_codes) {
  if (weight.read_mx) return Quantization::kMxFloat4;
  if (keeps_codes && weight.int4.read) return Quantization::kInt4;
  if (converts == Quantization::kFloat8 || converts == Quantization::kInt8) return converts;
  if (keeps_codes && weight.read_int8) return Quantization::kInt8;
  const bool float8 = keeps_codes && weight.scaling != Scaling::kNone;
  return float8 ? Quantization::kFloat8 : Quantization::kNone;
}

}  // namespace

const Linear& Packer::embedding(const TensorSpec& tensor) const {
  return pack({Stack{ProjectionSpec{tensor}}}, {.keeps_codes = false});
}

const Linear& Packer::plain(const ProjectionSpec& projection) const {
  return pack({Stack{projection}}, {.keeps_codes = false});
}

const Linear& Packer::plain_stack(std::span<const ProjectionSpec> parts,
                                  const MlpSpec* up_of) const {
  return pack({Stack(parts.begin(), parts.end())},
              {.keeps_codes = false, .up_of = up_of, .adaptable = true});
}

const float* Packer::constants(int count, float value) const {
  return backend_.pack_floats(std::vector<float>(count, value));
}

const Expansion& Packer::expansion(const TensorSpec& tensor) const {
  const Expansion& packed = backend_.pack_expansion(checkpoint_.matrix(tensor));
  placements_.expansions.emplace_back(tensor, &packed);
  return packed;
}

const float* Packer::floats(const std::optional<TensorSpec>& tensor) const {
  if (!tensor) return nullptr;
  const float* packed = backend_.pack_floats(checkpoint_.floats(*tensor));
  placements_.floats.emplace_back(*tensor, packed);
  return packed;
}

Norm Packer::norm(const std::optional<NormSpec>& spec) const {
  if (!spec) return {};
  return {spec->kind, spec->epsilon, floats(spec->weight), floats(spec->bias)};
}

const Linear& Packer::head(const TensorSpec& tensor, bool tied) const {
  return pack({Stack{ProjectionSpec{tensor}}},
              {.converts = conversion_.head, .keeps_codes = !tied});
}

const Linear& Packer::stack(std::span<const ProjectionSpec> parts) const {
  return pack({Stack(parts.begin(), parts.end())},
              {.converts = conversion_.layers, .adaptable = true});
}

const Linear& Packer::ending(const ProjectionSpec& projection) const {
  return pack({Stack{projection}},
              {.converts = conversion_.layers, .adds = true, .adaptable = true});
}

const Linear& Packer::up(const MlpSpec& mlp) const {
  return pack({up_stack(mlp)}, {.converts = conversion_.layers, .up_of = &mlp, .adaptable = true});
}

const Linear& Packer::experts_up(std::span<const MlpSpec> mlps) const {
  std::vector<Stack> stacks;
  for (const MlpSpec& mlp : mlps) stacks.push_back(up_stack(mlp));
  return pack(std::move(stacks),
              {.converts = conversion_.layers, .up_of = &mlps.front(), .routed = true});
}

const Linear& Packer::experts_down(std::span<const MlpSpec> mlps) const {
  std::vector<Stack> stacks;
  for (const MlpSpec& mlp : mlps) stacks.push_back({mlp.down});
  return pack(std::move(stacks), {.converts = conversion_.layers, .routed = true});
}

const Linear& Packer::pack(std::vector<Stack> stacks, const Form& form) const {
  const auto prepare = [&](const TensorSpec& weight, MatrixSource stored) {
    if (form.converts != Quantization::kInt4 || stored.int4.read || stored.read_mx) return stored;
    const std::optional<Int4Form> int4 = int4_form_for(weight.cols, weight.whole().cols);
    return int4 ? rounded_to_int4(stored, *int4) : stored;
  };
  std::vector<LinearSource> sources =
      stacked_sources(checkpoint_, stacks, Absent::kRefused, prepare);
  std::vector<Placements::Order> orders;
  for (LinearSource& source : sources) {
    source.quantization = held_as(source.weight, form.converts, form.keeps_codes);
    orders.push_back(source.weight.int4.order);
    source.adds = form.adds;
    if (form.adaptable)
      source.adaptable_parts = adapted_parts(stacks.front(), form.up_of != nullptr);
    if (form.up_of == nullptr) continue;
    source.activation = form.up_of->activation;
    source.gated = form.up_of->gate.has_value();
  }
  const Linear& packed = form.routed ? backend_.pack_experts(sources) : backend_.pack(sources[0]);
  placements_.linears.push_back({&packed, std::move(stacks), sources[0].gated, std::move(orders)});
  return packed;
}

}  // namespace warploom
