#include "layers/stack.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

namespace warploom {
namespace {

// Those that are absent have no `read`.
using Parts = std::shared_ptr<const std::vector<MatrixSource>>;

// Calls read(part, its first row, rows, how many values come before them) across the stacked rows.
template <typename Read>
void read_parts(const Parts& parts, int first_row, int rows, const Read& read) {
  int part_start = 0;
  for (const MatrixSource& part : *parts) {
    const int begin = std::max(first_row, part_start);
    const int end = std::min(first_row + rows, part_start + part.rows);
    if (begin < end) {
      read(part, begin - part_start, end - begin, size_t{1} * part.cols * (begin - first_row));
    }
    part_start += part.rows;
  }
}

MatrixSource stack_rows(std::vector<MatrixSource> sources) {
  const Parts parts = std::make_shared<const std::vector<MatrixSource>>(std::move(sources));
  MatrixSource stacked{.cols = parts->front().cols};
  for (const MatrixSource& part : *parts) stacked.rows += part.rows;
  const auto part_of = [parts](int& row) -> const MatrixSource& {
    auto part = parts->begin();
    for (; row >= part->rows; ++part) row -= part->rows;
    return *part;
  };
  stacked.scale = [part_of](int row, int block) {
    const MatrixSource& part = part_of(row);
    return part.scale(row, block);
  };
  stacked.on_gpu = [part_of](int row) {
    const MatrixSource& part = part_of(row);
    return part.on_gpu ? part.on_gpu(row) : GpuRows{};
  };
  stacked.read = [parts](int first_row, int rows, DType dtype, void* out) {
    read_parts(parts, first_row, rows, [&](const auto& part, int first, int count, size_t done) {
      part.read(first, count, dtype, static_cast<std::byte*>(out) + done * size_of(dtype));
    });
  };
  if (std::ranges::all_of(*parts, [](const auto& part) { return part.read_mx || !part.read; })) {
    stacked.read_mx = [parts](int first_row, int rows, uint8_t* codes, uint8_t* exponents) {
      read_parts(parts, first_row, rows, [&](const auto& part, int first, int count, size_t done) {
        part.read_mx(first, count, codes + done / 2, exponents + done / kMxBlock);
      });
    };
  }
  return stacked;
}

}  // namespace

std::vector<LinearSource> stacked_sources(const Checkpoint& checkpoint,
                                          std::span<const Stack> stacks, Absent absent) {
  const auto is_given = [&](const TensorSpec& tensor) {
    return absent == Absent::kRefused || checkpoint.holds(tensor);
  };
  std::vector<LinearSource> sources;
  std::optional<Scaling> scaling;
  for (const Stack& stack : stacks) {
    LinearSource& source = sources.emplace_back();
    const bool has_bias = std::ranges::any_of(stack, [](const auto& it) { return bool{it.bias}; });
    std::vector<MatrixSource> weights;
    Share rows;
    for (const auto& [weight, bias] : stack) {
      rows = {rows.end(), weight.rows};
      if (is_given(weight)) {
        const Scaling own = weights.emplace_back(checkpoint.matrix(weight)).scaling;
        const bool splits_a_run = own == Scaling::kBlocks && rows.first % kScaleRunRows != 0;
        scaling = own == scaling.value_or(own) && !splits_a_run ? own : Scaling::kNone;
      } else {
        weights.push_back({weight.rows, weight.cols});
        source.kept_rows.push_back(rows);
      }
      if (!has_bias) continue;
      source.bias.resize(rows.end());
      if (bias && is_given(*bias)) {
        std::ranges::copy(checkpoint.floats(*bias), &source.bias[rows.first]);
      } else if (bias) {
        source.kept_biases.push_back(rows);
      }
    }
    source.weight = stack_rows(std::move(weights));
  }
  for (LinearSource& source : sources) source.weight.scaling = scaling.value_or(Scaling::kNone);
  return sources;
}

}  // namespace warploom
