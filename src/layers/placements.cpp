#include "layers/placements.h"

#include <algorithm>
#include <optional>

#include "checkpoint/integer_matrix.h"
#include "checkpoint/rounding.h"

namespace warploom {
namespace {

const TensorSpec* first_given(const Checkpoint& update, const std::vector<Stack>& stacks,
                              bool with_biases) {
  for (const Stack& stack : stacks) {
    for (const auto& [weight, bias] : stack) {
      if (update.holds(weight)) return &weight;
      if (with_biases && bias && update.holds(*bias)) return &*bias;
    }
  }
  return nullptr;
}

std::string form_text(const Int4Form& form) {
  return fmt::format("groups of {}{}", form.group,
                     form.reorders ? fmt::format(" in {} reordered places", form.places) : "");
}

MatrixSource in_int4_form(const Int4Form& held, const TensorSpec& weight, MatrixSource given) {
  if (!given.int4.read) {
    if (!held.reorders) return rounded_to_int4(given, held);
    throw InputError("{} is held in INT4 with reordered inputs; give it packed, as it was loaded",
                     weight.name);
  }
  if (given.int4.form != held && common_form(given.int4.form, held) != held) {
    throw InputError("{} is held in INT4 with {}, but is given with {}; quantize it alike",
                     weight.name, form_text(held), form_text(given.int4.form));
  }
  given.int4 = reformed(given.int4, held);
  return given;
}

// Rows that are kept have the held order.
void settle_order(const Placements::Order& held, const Stack& stack, LinearSource& source) {
  Placements::Order& order = source.weight.int4.order;
  if (!order) order = held;
  if (source.weight.int4.read && (!held || source.kept_rows.empty() || *order == *held)) return;
  throw InputError(
      "{} and the weights that are fused with it would order their inputs differently; give them "
      "together, with one g_idx",
      stack.front().weight.name);
}

// None if the update leaves it alone.
std::vector<LinearSource> sources_for(const Placements::PlacedLinear& placed,
                                      const Checkpoint& update) {
  if (first_given(update, placed.stacks, true) == nullptr) return {};
  const Linear& held = *placed.linear;
  const TensorSpec* weight = first_given(update, placed.stacks, false);
  const bool int4 = held.quantization == Quantization::kInt4;
  const auto prepare = [&](const TensorSpec& tensor, MatrixSource given) {
    return int4 ? in_int4_form(held.int4, tensor, std::move(given)) : given;
  };
  std::vector<LinearSource> sources =
      stacked_sources(update, placed.stacks, Absent::kKept, prepare);
  for (size_t i = 0; i < sources.size(); ++i) {
    LinearSource& source = sources[i];
    if (int4 && weight == nullptr) source.weight.int4 = {held.int4, nullptr, [](auto...) {}};
    if (int4) settle_order(placed.orders[i], placed.stacks[i], source);
    if (weight != nullptr && held.scaling == Scaling::kBlocks &&
        source.weight.scaling != Scaling::kBlocks) {
      throw InputError(
          "{0} is held in FP8 with block scales; give it so, together with {0}_scale_inv, and "
          "likewise the weights that are fused with it",
          weight->name);
    }
    if (weight != nullptr && held.quantization == Quantization::kMxFloat4 &&
        !source.weight.read_mx) {
      throw InputError("{0} is held in MXFP4; give it so, as {0}_blocks and {0}_scales",
                       weight->name);
    }
    if (source.weight.scaling != held.scaling) source.weight.scaling = Scaling::kNone;
    source.quantization = held.quantization;
    source.gated = placed.gated;
  }
  return sources;
}

bool continues_part(const Stack& stack, size_t index, bool gated) {
  return !gated && index > 0 && stack[index].weight.name == stack[index - 1].weight.name;
}

// The parts' `down` are stacked, and their `up` lie along the diagonal. A rank takes the same rows
// and columns of them as of the weight.
LowRank change_to(const Stack& stack, bool gated, const AdapterWeights& adapter) {
  int rows = 0;
  int rank = 0;
  for (size_t index = 0; index < stack.size(); ++index) {
    rows += stack[index].weight.rows;
    const auto found = adapter.targets.find(stack[index].weight.name);
    if (found == adapter.targets.end() || continues_part(stack, index, gated)) continue;
    rank += found->second.down.rows;
  }

  const int cols = stack.front().weight.cols;
  std::vector<float> down;
  std::vector<float> up(static_cast<size_t>(rows) * rank);
  std::vector<LowRank::Part> parts;
  LowRank::Part block;
  for (size_t index = 0; index < stack.size(); ++index) {
    const TensorSpec& weight = stack[index].weight;
    block.rows = {block.rows.end(), weight.rows};
    const auto found = adapter.targets.find(weight.name);
    if (found == adapter.targets.end()) continue;
    const AdapterWeights::Target& target = found->second;
    const TensorCut cut = weight.cut.value_or(TensorCut{});
    if (continues_part(stack, index, gated)) {
      parts.back().rows.count += weight.rows;
    } else {
      block.ranks = {block.ranks.end(), target.down.rows};
      parts.push_back(block);
      const std::vector<float> own =
          adapter.checkpoint.floats(target.down.with_cols({cut.first_col, cols}));
      down.insert(down.end(), own.begin(), own.end());
    }
    const std::vector<float> own =
        adapter.checkpoint.floats(target.up.with_rows({cut.first_row, weight.rows}));
    const size_t own_rank = target.down.rows;
    const size_t corner = static_cast<size_t>(block.rows.first) * rank + block.ranks.first;
    for (size_t i = 0; i < own.size(); ++i) {
      up[corner + i / own_rank * rank + i % own_rank] = target.scale * own[i];
    }
  }
  return LowRank{source_of(std::move(down), rank, cols), source_of(std::move(up), rows, rank),
                 std::move(parts)};
}

}  // namespace

int adapted_parts(const Stack& stack, bool gated) {
  int parts = 0;
  for (size_t i = 0; i < stack.size(); ++i) parts += continues_part(stack, i, gated) ? 0 : 1;
  return parts;
}

void Placements::check(const Checkpoint& update) const {
  for (const PlacedLinear& placed : linears) sources_for(placed, update);
}

void Placements::write(const Checkpoint& update, Backend& backend) const {
  for (const PlacedLinear& placed : linears) {
    const std::vector<LinearSource> sources = sources_for(placed, update);
    if (!sources.empty()) backend.repack(*placed.linear, sources);
    for (size_t i = 0; i < sources.size(); ++i) placed.orders[i] = sources[i].weight.int4.order;
  }
  for (const auto& [tensor, expansion] : expansions) {
    if (update.holds(tensor)) backend.repack_expansion(*expansion, update.matrix(tensor));
  }
  for (const auto& [tensor, packed] : floats) {
    if (update.holds(tensor)) backend.repack_floats(packed, update.floats(tensor));
  }
  backend.end_repacking();
}

void Placements::adapt(AdapterId id, const AdapterWeights& adapter, Backend& backend) const {
  const auto is_target = [&](const ProjectionSpec& part) {
    return adapter.targets.contains(part.weight.name);
  };
  std::vector<LinearChange> changes;
  for (const PlacedLinear& placed : linears) {
    const Stack& stack = placed.stacks.front();
    if (std::ranges::none_of(stack, is_target)) continue;
    changes.push_back({placed.linear, [&] { return change_to(stack, placed.gated, adapter); }});
  }
  backend.adapt(id, changes);
}

}  // namespace warploom
