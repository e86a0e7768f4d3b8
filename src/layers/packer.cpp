#include "layers/packer.h"

#include <utility>
#include <vector>

namespace warploom {
namespace {

Stack up_stack(const MlpSpec& mlp) { return mlp.gate ? Stack{*mlp.gate, mlp.up} : Stack{mlp.up}; }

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
  const bool int8 = quantization_ == Quantization::kInt8;
  return pack({Stack{ProjectionSpec{tensor}}},
              {.converts = int8 ? quantization_ : Quantization::kNone, .keeps_codes = !tied});
}

const Linear& Packer::stack(std::span<const ProjectionSpec> parts) const {
  return pack({Stack(parts.begin(), parts.end())}, {.converts = quantization_, .adaptable = true});
}

const Linear& Packer::ending(const ProjectionSpec& projection) const {
  return pack({Stack{projection}}, {.converts = quantization_, .adds = true, .adaptable = true});
}

const Linear& Packer::up(const MlpSpec& mlp) const {
  return pack({up_stack(mlp)}, {.converts = quantization_, .up_of = &mlp, .adaptable = true});
}

const Linear& Packer::experts_up(std::span<const MlpSpec> mlps) const {
  std::vector<Stack> stacks;
  for (const MlpSpec& mlp : mlps) stacks.push_back(up_stack(mlp));
  return pack(std::move(stacks),
              {.converts = quantization_, .up_of = &mlps.front(), .routed = true});
}

const Linear& Packer::experts_down(std::span<const MlpSpec> mlps) const {
  std::vector<Stack> stacks;
  for (const MlpSpec& mlp : mlps) stacks.push_back({mlp.down});
  return pack(std::move(stacks), {.converts = quantization_, .routed = true});
}

const Linear& Packer::pack(std::vector<Stack> stacks, const Form& form) const {
  std::vector<LinearSource> sources = stacked_sources(checkpoint_, stacks, Absent::kRefused);
  for (LinearSource& source : sources) {
    source.quantization = form.converts;
    if (source.weight.read_mx) {
      source.quantization = Quantization::kMxFloat4;
    } else if (form.converts == Quantization::kNone && form.keeps_codes &&
               source.weight.scaling != Scaling::kNone) {
      source.quantization = Quantization::kFloat8;
    }
    source.adds = form.adds;
    if (form.adaptable)
      source.adaptable_parts = adapted_parts(stacks.front(), form.up_of != nullptr);
    if (form.up_of == nullptr) continue;
    source.activation = form.up_of->activation;
    source.gated = form.up_of->gate.has_value();
  }
  const Linear& packed = form.routed ? backend_.pack_experts(sources) : backend_.pack(sources[0]);
  placements_.linears.push_back({&packed, std::move(stacks), sources[0].gated});
  return packed;
}

}  // namespace warploom
