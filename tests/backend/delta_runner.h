// Feeds random texts through the delta rule, and knows what should come out.
#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"

namespace warploom {

struct DeltaSetup {
  DeltaShape shape;
  int slots = 1;
  int rows = 256;        // Of a step, and of a text.
  float value_size = 1;  // Of v's inputs. A power of two.
  Quantization reader = Quantization::kNone;

  int out_cols() const { return shape.value_heads * shape.value_dim; }
};

// One sequence's rows in one step.
struct DeltaPiece {
  int text = 0;
  int first = 0;
  int rows = 1;
  int prompt = 0;  // Positions from here on are generated.
  StateUse use;
};

class DeltaRunner {
 public:
  // It runs the second of two layers, on `slots + 2` states that start full of NaN.
  explicit DeltaRunner(const DeltaSetup& setup);

  // Returns each piece's results, [rows, value_heads * value_dim].
  std::vector<std::vector<float>> run(const std::vector<DeltaPiece>& pieces);
  // Through the host, as a cache would.
  void copy_state(StateId from, StateId to);

  const Codes& codes() const { return out_.codes; }

  // [length, value_heads * value_dim]
  std::vector<double> reference(int text, int length) const;

 private:
  std::vector<float> inputs_of(int text, int position) const;
  std::vector<float> gates_of(int text, int position) const;
  void submit(const std::vector<DeltaPiece>& pieces);

  DeltaSetup setup_;
  std::vector<float> query_taps_;
  std::vector<float> key_taps_;
  std::vector<float> value_taps_;
  std::vector<float> log_rates_;
  std::vector<float> biases_;
  std::vector<float> norm_;

  std::unique_ptr<Backend> backend_;
  std::unique_ptr<CachePort> states_;
  Matrix inputs_;
  Matrix gates_;
  Matrix out_;
};

}  // namespace warploom
