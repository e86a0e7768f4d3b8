#include "cpu/products.h"

#include <algorithm>

#include "base/math.h"
#include "cpu/tasks.h"

namespace warploom::cpu {
namespace {

// The time that a panel takes, in rows.
int cost_of(int rows) {
  constexpr int kRowsForFree = 8;  // Up to here, reading the weights takes longer than the sums.
  return std::max(rows, kRowsForFree);
}

}  // namespace

void ExpertRows::clear() {
  blocks_.clear();
  cost_ = 0;
}

void ExpertRows::append(int expert, Range rows) {
  const int count = rows.end - rows.begin;
  const int blocks = ceil_div(count, kMaxLinearRows);
  for (int block = 0; block < blocks; ++block) {
    const Range part = part_of(count, blocks, block);
    blocks_.push_back({expert, {rows.begin + part.begin, rows.begin + part.end}, cost_});
    cost_ += cost_of(part.end - part.begin);
  }
}

int ExpertRows::expert_of(int row) const {
  const auto end_of = [](const Block& block) { return block.rows.end; };
  return std::ranges::upper_bound(blocks_, row, {}, end_of)->expert;
}

// A block of inputs is 64 neighbouring places. So a weight that reorders takes plain values, and
// its product quantizes them.
Matrix Products::input_for(const Linear& reader, const Matrix& matrix, Writer writer) {
  if (reader.takes_codes()) {
    return matrices_.with_codes(matrix, reader.quantization, input_scaling(reader, writer));
  }
  if (reader.quantization != Quantization::kInt4) return matrix;
  if (!reader.int4.reorders) {
    return matrices_.with_codes(matrix, Quantization::kInt8, Scaling::kBlocks);
  }
  reordered(reader, matrix);  // So that its memory counts before the cache is planned.
  return matrix;
}

const Matrix& Products::reordered(const Linear& weight, const Matrix& in) {
  Matrix& matrix = reordered_[{in.rows, weight.int4.places}];
  if (matrix.data == nullptr) {
    matrix = matrices_.allocate_codes(in.rows, weight.int4.places, Quantization::kInt8);
  }
  return matrix;
}

LinearKernel Products::kernel_for(Quantization quantization) const {
  switch (quantization) {
    case Quantization::kFloat8:
      return kernels_.linear_float8;
    case Quantization::kInt8:
      return kernels_.linear_int8;
    case Quantization::kInt4:
      return kernels_.linear_int4;
    case Quantization::kMxFloat4:
      return kernels_.linear_mx;
    default:
      return kernels_.linear;
  }
}

int Products::tasks_per_thread(const PackedLinear& weight, int cost) const {
  constexpr int64_t kTaskProducts = int64_t{512} << 10;
  const int64_t products = int64_t{2} * kernels_.lanes * weight.panels * weight.depth * cost;
  return static_cast<int>(std::clamp<int64_t>(products / kTaskProducts / pool_.threads(), 1, 16));
}

void Products::multiply(const PackedLinear& weight, int rows, const Matrix& in, const Matrix& out) {
  if (rows == 0) return;
  const Matrix& left = weight.int4.reorders ? reordered(weight, in) : in;
  if (weight.int4.reorders) {
    for_each_row(pool_, rows, 4,
                 [&](int row) { kernels_.reorder_row(in, weight.order, left, row); });
  }
  const int blocks = ceil_div(rows, kMaxLinearRows);
  const int rounds = tasks_per_thread(weight, cost_of(rows));
  const int parts = std::min(weight.panels, ceil_div(rounds, blocks) * pool_.threads());
  const LinearKernel kernel = kernel_for(weight.quantization);
  pool_.run(blocks * parts, [&](int task, int) {
    kernel(weight, left, out, part_of(rows, blocks, task / parts),
           part_of(weight.panels, parts, task % parts));
  });
}

// The panels of all blocks lie in a line, each as long as its cost. A task takes those that start
// in its part of the line.
void Products::multiply(const PackedExperts& weights, const ExpertRows& rows, const Matrix& in,
                        const Matrix& out) {
  if (rows.blocks().empty()) return;
  const Matrix& left = weights.int4.reorders ? reordered(weights, in) : in;
  if (weights.int4.reorders) {
    for_each_row(pool_, rows.rows(), 4, [&](int row) {
      kernels_.reorder_row(in, weights.experts[rows.expert_of(row)]->order, left, row);
    });
  }
  const int64_t panels = weights.experts.front()->panels;
  const int64_t length = panels * rows.cost();
  const int tasks = tasks_per_thread(*weights.experts.front(), rows.cost()) * pool_.threads();
  const LinearKernel kernel = kernel_for(weights.quantization);
  const auto start_of = [&](const ExpertRows::Block& block) { return panels * block.cost_before; };
  pool_.run(tasks, [&](int task, int) {
    const int64_t begin = length * task / tasks;
    const int64_t end = length * (task + 1) / tasks;
    for (auto block = std::ranges::upper_bound(rows.blocks(), begin, {}, start_of) - 1;
         block != rows.blocks().end() && start_of(*block) < end; ++block) {
      const int64_t cost = cost_of(block->rows.end - block->rows.begin);
      const auto panels_before = [&](int64_t point) {
        return static_cast<int>(
            ceil_div(std::clamp<int64_t>(point - start_of(*block), 0, panels * cost), cost));
      };
      kernel(*weights.experts[block->expert], left, out, block->rows,
             {panels_before(begin), panels_before(end)});
    }
  });
}

}  // namespace warploom::cpu
