#include "backend/delta_runner.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "backend/codes.h"
#include "backend/rig.h"

namespace warploom {
namespace {

constexpr float kEpsilon = 1e-4F;  // Large enough to show.
constexpr int kLayer = 1;

uint64_t seed_of(int text, int position, int part) {
  return (uint64_t{1} * (text + 1) << 40) + (uint64_t{1} * position << 16) + part;
}

std::vector<float> noise_around(float mean, int count, uint64_t seed, float deviation) {
  std::vector<float> values = BackendTest::noise(count, seed, deviation);
  for (float& value : values) value += mean;
  return values;
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

void scale_to(std::vector<double>& values, double length, double epsilon) {
  const double factor = length / std::sqrt(dot<double>(values, values) + epsilon);
  for (double& value : values) value *= factor;
}

}  // namespace

DeltaRunner::DeltaRunner(const DeltaSetup& setup) : setup_(setup) {
  const DeltaShape& shape = setup.shape;
  query_taps_ = noise_around(0.25F, shape.taps * shape.key_heads * shape.key_dim, 1, 0.5F);
  key_taps_ = noise_around(0.25F, shape.taps * shape.key_heads * shape.key_dim, 2, 0.5F);
  value_taps_ = noise_around(0, shape.taps * setup.out_cols(), 3, 0.5F);
  biases_ = noise_around(0, shape.value_heads, 4, 0.5F);
  norm_ = noise_around(1, shape.value_dim, 5, 0.25F);
  // Some heads remember hundreds of tokens, and some hardly one.
  constexpr std::array kLogRates{-6.0F, -3.0F, 2.0F, -4.5F, -1.0F};
  for (int i = 0; i < shape.value_heads; ++i) log_rates_.push_back(kLogRates[i % kLogRates.size()]);

  CacheSpec cache(1, 1, 64);
  cache.recurrent_layers = kLayer + 1;
  cache.delta = shape;
  backend_ = BackendTest::make_backend({setup.slots, setup.rows, setup.slots, setup.rows}, cache);
  inputs_ = backend_->allocate(Rows::kTokens, shape.inputs(), Role::kHidden);
  gates_ = backend_->allocate(Rows::kTokens, 2 * shape.value_heads, Role::kHidden);
  out_ = backend_->input_for(
      pack_reader(*backend_, setup.out_cols(), setup.reader),
      backend_->allocate(Rows::kTokens, setup.out_cols(), Role::kLinearInput), Writer::kLinear);
  const DeltaRule layer{.layer = kLayer,
                        .query_taps = backend_->pack_floats(query_taps_),
                        .key_taps = backend_->pack_floats(key_taps_),
                        .value_taps = backend_->pack_floats(value_taps_),
                        .log_rates = backend_->pack_floats(log_rates_),
                        .biases = backend_->pack_floats(biases_),
                        .norm_weight = backend_->pack_floats(norm_),
                        .epsilon = kEpsilon};
  const int states = setup.slots + 2;
  backend_->allocate_states(states);
  backend_->start(setup.slots * ceil_div(setup.rows, kPageTokens),
                  [this, layer] { backend_->delta_rule(layer, inputs_, gates_, out_); });
  states_ = backend_->open_states();

  std::vector nans(states_->formats()[kLayer].run_bytes(), std::byte{0xff});
  for (StateId state = 0; state < states; ++state) {
    states_->copy({PageCopy::Way::kToCache, kLayer, {&state, 1}, nans.data(), nans.size()});
  }
}

// Keys and queries have much in common, as in a trained model, so a chunk's rows depend strongly on
// each other.
std::vector<float> DeltaRunner::inputs_of(int text, int position) const {
  const DeltaShape& shape = setup_.shape;
  std::vector<float> row = BackendTest::noise(shape.inputs(), seed_of(text, position, 0));
  for (int head = 0; head < shape.key_heads; ++head) {
    const DeltaShape::Columns cols = shape.columns_of(head);
    for (int i = 0; i < shape.key_dim; ++i) {
      for (const int col : {cols.q + i, cols.k + i}) row[col] = std::abs(row[col]);
    }
    for (int i = 0; i < shape.group_width(); ++i) row[cols.v + i] *= setup_.value_size;
  }
  return row;
}

std::vector<float> DeltaRunner::gates_of(int text, int position) const {
  std::vector<float> row = BackendTest::noise(gates_.cols, seed_of(text, position, 1));
  if (position % 50 == 20) row[setup_.shape.columns_of(0).a] = 96;  // Its exponential overflows.
  return row;
}

void DeltaRunner::submit(const std::vector<DeltaPiece>& pieces) {
  Step step;
  for (const DeltaPiece& piece : pieces) {
    step.sequences.push_back({static_cast<int>(step.sequences.size()),
                              static_cast<int>(step.tokens.size()), piece.rows, piece.first,
                              static_cast<int>(step.pages.size()),
                              std::clamp(piece.prompt - piece.first, 0, piece.rows)});
    step.states.push_back(piece.use);
    step.tokens.resize(step.tokens.size() + piece.rows);
    for (int i = 0; i < ceil_div(piece.first + piece.rows, kPageTokens); ++i) {
      step.pages.push_back(static_cast<PageId>(step.pages.size()));
    }
  }
  backend_->submit(step);
  backend_->wait();
}

std::vector<std::vector<float>> DeltaRunner::run(const std::vector<DeltaPiece>& pieces) {
  std::vector<float> inputs;
  std::vector<float> gates;
  int rows = 0;
  for (const DeltaPiece& piece : pieces) {
    for (int position = piece.first; position < piece.first + piece.rows; ++position, ++rows) {
      std::ranges::copy(inputs_of(piece.text, position), std::back_inserter(inputs));
      std::ranges::copy(gates_of(piece.text, position), std::back_inserter(gates));
    }
  }
  const size_t with_next = std::min(rows + 1, setup_.rows);
  inputs.resize(with_next * inputs_.cols, std::nanf(""));
  gates.resize(with_next * gates_.cols, std::nanf(""));
  backend_->write(inputs_, inputs);
  backend_->write(gates_, gates);
  backend_->write(out_, std::vector(with_next * out_.cols, std::nanf("")));
  submit(pieces);

  const std::vector<float> out = backend_->read(out_, rows);
  std::vector<std::vector<float>> results;
  for (int row = 0; const DeltaPiece& piece : pieces) {
    const auto part = rows_of(out, out_.cols, std::exchange(row, row + piece.rows), piece.rows);
    results.emplace_back(part.begin(), part.end());
  }
  return results;
}

void DeltaRunner::copy_state(StateId from, StateId to) {
  std::vector<std::byte> bytes(states_->formats()[kLayer].run_bytes());
  states_->copy({PageCopy::Way::kToHost, kLayer, {&from, 1}, bytes.data(), bytes.size()});
  states_->copy({PageCopy::Way::kToCache, kLayer, {&to, 1}, bytes.data(), bytes.size()});
}

std::vector<double> DeltaRunner::reference(int text, int length) const {
  const DeltaShape& shape = setup_.shape;
  const size_t dim = shape.value_dim;
  std::vector<std::vector<float>> inputs;
  const auto convolve = [&](int col, int count, const std::vector<float>& taps, int head) {
    std::vector<double> values(count);
    for (int back = 0; back < shape.taps && back < std::ssize(inputs); ++back) {
      const auto weights = rows_of(taps, taps.size() / shape.taps, shape.taps - 1 - back);
      const std::vector<float>& row = inputs.rbegin()[back];
      for (int i = 0; i < count; ++i) values[i] += double{row[col + i]} * weights[head * count + i];
    }
    for (double& value : values) value *= sigmoid(value);
    return values;
  };

  std::vector columns(setup_.out_cols(), std::vector<double>(shape.key_dim));  // Of each head's S.
  std::vector<double> out;
  for (int position = 0; position < length; ++position) {
    inputs.push_back(inputs_of(text, position));
    const std::vector<float> gates = gates_of(text, position);
    for (int head = 0; head < shape.value_heads; ++head) {
      const int key_head = head / shape.group();
      const int member = head % shape.group();
      const int offset = member * shape.value_dim;
      const DeltaShape::Columns cols = shape.columns_of(key_head);
      std::vector<double> q = convolve(cols.q, shape.key_dim, query_taps_, key_head);
      std::vector<double> k = convolve(cols.k, shape.key_dim, key_taps_, key_head);
      const std::vector<double> v = convolve(cols.v + offset, shape.value_dim, value_taps_, head);
      scale_to(q, 1 / std::sqrt(shape.key_dim), kUnitEpsilon);
      scale_to(k, 1, kUnitEpsilon);
      const double step = std::log1p(std::exp(double{gates[cols.a + member]} + biases_[head]));
      const double decay = std::exp(-std::exp(double{log_rates_[head]}) * step);
      const double rate = sigmoid(gates[cols.b + member]);

      std::vector<double> result(dim);
      for (size_t j = 0; j < dim; ++j) {
        std::vector<double>& column = columns[head * dim + j];
        const double delta = rate * (v[j] - decay * dot<double>(column, k));
        for (int i = 0; i < shape.key_dim; ++i) column[i] = decay * column[i] + k[i] * delta;
        result[j] = dot<double>(column, q);
      }
      scale_to(result, std::sqrt(shape.value_dim), double{kEpsilon} * shape.value_dim);
      for (size_t j = 0; j < dim; ++j) {
        const double z = inputs.back()[cols.z + offset + j];
        out.push_back(result[j] * norm_[j] * z * sigmoid(z));
      }
    }
  }
  return out;
}

}  // namespace warploom
