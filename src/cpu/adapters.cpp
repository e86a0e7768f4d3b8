#include "cpu/adapters.h"

#include <algorithm>

namespace warploom::cpu {

void Adapters::add(AdapterId id, const PackedLinear& weight, const LowRank& change) {
  Adapter& adapter =
      adapters_.try_emplace(id, Adapter{{options_.dtype, kernels_, HostMemory::Pages::kSmall}})
          .first->second;
  Change packed{adapter.weights.pack({change.down}, pool_),
                adapter.weights.pack({.weight = change.up, .gated = weight.gated}, pool_)};
  packed.up.gated = false;
  packed.up.outputs = 2 * kernels_.lanes * packed.up.panels;
  adapter.changes[&weight] = packed;
}

void Adapters::append(std::vector<Run>& runs, const Adapter* adapter, int row) {
  if (adapter == nullptr) return;
  const bool extends = !runs.empty() && runs.back().adapter == adapter &&
                       runs.back().rows.end == row && row - runs.back().rows.begin < kMaxLinearRows;
  if (!extends) runs.push_back({adapter, {row, row}});
  ++runs.back().rows.end;
}

void Adapters::begin_step(const Step& step) {
  token_runs_.clear();
  output_runs_.clear();
  if (step.adapters.empty()) return;
  std::vector<const Adapter*> of_row(step.tokens.size());
  for (size_t i = 0; i < step.sequences.size(); ++i) {
    const auto found = adapters_.find(step.adapters[i]);
    if (found == adapters_.end()) continue;  // It changes nothing that this rank holds.
    const StepSequence& sequence = step.sequences[i];
    std::fill_n(&of_row[sequence.first_row], sequence.rows, &found->second);
  }
  for (int row = 0; const Adapter* adapter : of_row) append(token_runs_, adapter, row++);
  for (int row = 0; const StepOutput& output : step.outputs) {
    append(output_runs_, of_row[output.row], row++);
  }
}

const Matrix& Adapters::scratch(Use use, int cols) {
  Matrix& matrix = scratch_[{use, cols}];
  if (matrix.data == nullptr) {
    matrix = matrices_.allocate(std::max(options_.limits.rows, options_.limits.outputs), cols,
                                use == Use::kBiases ? DType::kFloat32 : kernels_.input_dtype);
  }
  return matrix;
}

PackedLinear Adapters::applied(const PackedLinear& weight, Rows rows, const Matrix& in) {
  struct Task {
    const Change& change;
    Range rows;
    const Matrix& reduced;
  };
  std::vector<Task> tasks;
  for (const Run& run : rows == Rows::kTokens ? token_runs_ : output_runs_) {
    const auto found = run.adapter->changes.find(&weight);
    if (found == run.adapter->changes.end()) continue;
    tasks.push_back({found->second, run.rows, scratch(Use::kReduced, found->second.up.inputs)});
  }
  if (tasks.empty()) return weight;

  const bool has_codes = in.codes.data != nullptr;  // An adapter reads the values behind them.
  const Matrix& values = has_codes ? scratch(Use::kInput, in.cols) : in;
  const Matrix& biases = scratch(Use::kBiases, tasks.front().change.up.outputs);
  row_biases_.assign(biases.rows, nullptr);
  pool_.run(static_cast<int>(tasks.size()), [&](int index, int) {
    const auto& [change, range, reduced] = tasks[index];
    for (int row = range.begin; row < range.end; ++row) {
      row_biases_[row] = row_floats(biases, row);
      if (!has_codes) continue;
      convert(row_floats(in, row), in.dtype, rows_from(values, row).data, values.dtype, in.cols);
    }
    kernels_.linear(change.down, values, reduced, range, {0, change.down.panels});
    kernels_.linear(change.up, reduced, biases, range, {0, change.up.panels});
  });
  PackedLinear adapted = weight;
  adapted.row_biases = row_biases_.data();
  return adapted;
}

}  // namespace warploom::cpu
