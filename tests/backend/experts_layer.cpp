#include "backend/experts_layer.h"

#include <algorithm>

#include "backend/rig.h"

namespace warploom {
namespace {

constexpr int kMostSequences = 32;

}  // namespace

std::unique_ptr<Backend> make_experts_backend(ExpertsShape shape, int rows) {
  return BackendTest::make_backend({.limits = {std::min(rows, kMostSequences), rows, rows, rows},
                                    .cache = {1, 1, 64},
                                    .query_heads = 1,
                                    .vocabulary = 64,
                                    .experts = shape});
}

Step experts_step(int rows) {
  Step step = plain_step(rows);
  if (rows > kMostSequences) return step;
  step.sequences.clear();
  for (int row = 0; row < rows; ++row) step.sequences.push_back({row, row, 1, 0, row});
  step.pages.assign(rows, 0);
  return step;
}

ExpertsLayer::ExpertsLayer(Backend& backend, const RoutingRule& rule, int inputs,
                           const std::vector<std::vector<LinearSource>>& products, Writer writer,
                           Rows rows)
    : backend_(backend),
      rows_(rows),
      routing_(rule.routing),
      logits_(backend.allocate(rows, rule.shape.experts, Role::kFloat32)),
      in_(backend.allocate(rows, inputs, Role::kLinearInput)) {
  if (!rule.selection_bias.empty()) {
    routing_.selection_bias = backend.pack_floats(rule.selection_bias);
  }
  int cols = inputs;
  for (const std::vector<LinearSource>& sources : products) {
    const Linear& product = *products_.emplace_back(&backend.pack_experts(sources));
    routed_.push_back(backend.input_for(product,
                                        backend.allocate(Rows::kRouted, cols, Role::kLinearInput),
                                        routed_.empty() ? writer : Writer::kLinear));
    cols = product.outputs;
  }
  routed_.push_back(backend.allocate(Rows::kRouted, cols, Role::kHidden));
  residual_ = backend.allocate(rows, cols, Role::kHidden);
}

void ExpertsLayer::dispatch() const {
  backend_.route(rows_, routing_, logits_);
  backend_.dispatch(in_, routed_.front());
}

void ExpertsLayer::finish() const {
  for (size_t i = 0; i < products_.size(); ++i) {
    backend_.linear(Rows::kRouted, *products_[i], routed_[i], routed_[i + 1]);
  }
  backend_.combine(routed_.back(), residual_);
}

void ExpertsLayer::write(std::span<const float> logits, std::span<const float> x,
                         std::span<const float> residual) const {
  for (const Matrix& matrix : routed_) poison(backend_, matrix);
  poison(backend_, in_);
  backend_.write(logits_, logits);
  backend_.write(in_, x);
  backend_.write(residual_, residual);
}

}  // namespace warploom
