#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/routing.h"

namespace warploom {

// For steps of up to `rows`.
std::unique_ptr<Backend> make_experts_backend(ExpertsShape shape, int rows);

// With few rows, each is a sequence of its own, as a GPU has a finer ladder of graphs for those.
Step experts_step(int rows);

// The operations from `route` to `combine`. The order of routed rows is the back end's own affair,
// so only the residual can be read.
class ExpertsLayer {
 public:
  // products: a source for each expert, for each product in turn. Without any, it combines what it
  // dispatched. The first one's input is scaled as if `writer` wrote it.
  ExpertsLayer(Backend& backend, const RoutingRule& rule, int inputs,
               const std::vector<std::vector<LinearSource>>& products,
               Writer writer = Writer::kDispatch, Rows rows = Rows::kTokens);

  void dispatch() const;
  void finish() const;
  void forward() const {
    dispatch();
    finish();
  }

  // Also poisons the routed rows.
  void write(std::span<const float> logits, std::span<const float> x,
             std::span<const float> residual) const;
  std::vector<float> read(int rows) const { return backend_.read(residual_, rows); }

  const Linear& product(size_t index) const { return *products_[index]; }
  const Matrix& input_of(size_t product) const { return routed_[product]; }

 private:
  Backend& backend_;
  Rows rows_;
  Routing routing_;
  std::vector<const Linear*> products_;
  Matrix logits_;
  Matrix in_;
  std::vector<Matrix> routed_;  // Each product's input, and then the results.
  Matrix residual_;
};

}  // namespace warploom
