#include "layers/stack.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "checkpoint/integer_matrix.h"

namespace warploom {
namespace {

// Those that are absent have no `read`.
using Parts = std::shared_ptr<const std::vector<MatrixSource>>;

// Calls read(part, its first row, rows, how many rows come before them) across the stacked rows.
template <typename Read>
void read_parts(const Parts& parts, int first_row, int rows, const Read& read) {
  int part_start = 0;
  for (const MatrixSource& part : *parts) {
    const int begin = std::max(first_row, part_start);
    const int end = std::min(first_row + rows, part_start + part.rows);
    if (begin < end) {
      read(part, begin - part_start, end - begin, static_cast<size_t>(begin - first_row));
    }
    part_start += part.rows;
  }
}

// None unless every weight that is given is in INT4.
std::optional<Int4Form> shared_form(const std::vector<std::vector<MatrixSource>>& stacks) {
  std::optional<Int4Form> form;
  for (const std::vector<MatrixSource>& parts : stacks) {
    for (const MatrixSource& part : parts) {
      if (!part.read) continue;
      if (!part.int4.read) return std::nullopt;
      const Int4Form& own = part.int4.form;
      form = own == form.value_or(own) ? own : common_form(*form, own);
    }
  }
  return form;
}

// Without a `read` if their orders differ.
Int4Source stack_int4(std::vector<MatrixSource> sources, const Int4Form& form) {
  Int4Source stacked{form};
  for (MatrixSource& part : sources) {
    if (!part.read) continue;
    part.int4 = reformed(part.int4, form);
    if (stacked.order && *stacked.order != *part.int4.order) return {};
    stacked.order = part.int4.order;
  }
  const Parts parts = std::make_shared<const std::vector<MatrixSource>>(std::move(sources));
  stacked.read = [parts, form](int first_row, int rows, uint8_t* codes, float* scales,
                               uint8_t* zeros) {
    read_parts(parts, first_row, rows, [&](const auto& part, int first, int count, size_t done) {
      const size_t groups = done * form.groups();
      part.int4.read(first, count, codes + done * form.places / 2, scales + groups, zeros + groups);
    });
  };
  return stacked;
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
      part.read(first, count, dtype,
                static_cast<std::byte*>(out) + done * part.cols * size_of(dtype));
    });
  };
  if (std::ranges::all_of(*parts, [](const auto& part) { return part.read_mx || !part.read; })) {
    stacked.read_mx = [parts](int first_row, int rows, uint8_t* codes, uint8_t* exponents) {
      read_parts(parts, first_row, rows, [&](const auto& part, int first, int count, size_t done) {
        part.read_mx(first, count, codes + done * part.cols / 2,
                     exponents + done * part.cols / kMxBlock);
      });
    };
  }
  if (std::ranges::all_of(*parts, [](const auto& part) { return part.read_int8 || !part.read; })) {
    stacked.read_int8 = [parts](int first_row, int rows, int8_t* codes, float* scales) {
      read_parts(parts, first_row, rows, [&](const auto& part, int first, int count, size_t done) {
        part.read_int8(first, count, codes + done * part.cols, scales + done);
      });
    };
  }
  return stacked;
}

// Experts are held alike, so all keep their integers or none does.
void settle_integers(const std::vector<std::vector<MatrixSource>>& parts,
                     std::vector<LinearSource>& sources) {
  bool int4 = true;
  bool int8 = true;
  const std::optional<Int4Form> form = shared_form(parts);
  for (size_t i = 0; i < sources.size(); ++i) {
    MatrixSource& weight = sources[i].weight;
    if (form) weight.int4 = stack_int4(parts[i], *form);
    int4 = int4 && weight.int4.read;
    int8 = int8 && weight.read_int8;
  }
  for (LinearSource& source : sources) {
    if (!int4) source.weight.int4 = {};
    if (!int8) source.weight.read_int8 = nullptr;
  }
}

}  // namespace

std::vector<LinearSource> stacked_sources(const Checkpoint& checkpoint,
                                          std::span<const Stack> stacks, Absent absent,
                                          const PreparePart& prepare) {
  const auto is_given = [&](const TensorSpec& tensor) {
    return absent == Absent::kRefused || checkpoint.holds(tensor);
  };
  std::vector<LinearSource> sources;
  std::vector<std::vector<MatrixSource>> parts;
  std::optional<Scaling> scaling;
  for (const Stack& stack : stacks) {
    LinearSource& source = sources.emplace_back();
    const bool has_bias = std::ranges::any_of(stack, [](const auto& it) { return bool{it.bias}; });
    std::vector<MatrixSource>& weights = parts.emplace_back();
    Share rows;
    for (const auto& [weight, bias] : stack) {
      rows = {rows.end(), weight.rows};
      if (is_given(weight)) {
        const Scaling own =
            weights.emplace_back(prepare(weight, checkpoint.matrix(weight))).scaling;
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
    source.weight = stack_rows(weights);
  }
  settle_integers(parts, sources);
  for (LinearSource& source : sources) source.weight.scaling = scaling.value_or(Scaling::kNone);
  return sources;
}

}  // namespace warploom
