#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>

#include "backend/backend.h"
#include "layers/model_spec.h"

namespace warploom {

// What flows through a layer; all layers share one set. A block reads a form of `normed`, and adds
// to a residual.
class Activations {
 public:
  Activations(const ModelSpec& model, Backend& backend);

  // A block's inner matrix. Those of one name and width are one, allocated on first use.
  Matrix inner(const std::string& name, Rows rows, int cols, Role role);
  // What a block adds to if a norm follows it. It is zero between blocks.
  Matrix branch(const std::string& name = "branch") {
    return inner(name, Rows::kTokens, residual.cols, Role::kHidden);
  }

  Matrix residual;
  Matrix normed;
  Matrix attention_input;                // The same, except in some draft heads.
  std::optional<Matrix> angles;          // With RoPE.
  std::optional<Matrix> sliding_angles;  // The same, unless the layers that slide have their own.

 private:
  Backend& backend_;
  std::map<std::pair<std::string, int>, Matrix> inner_;
};

}  // namespace warploom
