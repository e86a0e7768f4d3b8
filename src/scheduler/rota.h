// Whose turn it is to sit out a step.
//
// A device that computes rows in tiles takes as long for a few rows past a tile's end as for a
// whole tile more. Those few sequences rest instead, each in its turn, and the step is shorter for
// all.
#pragma once

namespace warploom {

class Rota {
 public:
  explicit Rota(int row_tile) : row_tile_(row_tile) {}

  // With so many sequences that may rest, which `rests` knows by their order.
  void start_step(int sequences) {
    const int surplus = sequences % row_tile_;
    sequences_ = sequences;
    first_ += resting_;
    if (sequences > 0) first_ %= sequences;
    resting_ = surplus * kFewestStepsApart <= sequences ? surplus : 0;
  }

  int resting() const { return resting_; }
  bool rests(int index) const {
    return resting_ > 0 && (index + sequences_ - first_) % sequences_ < resting_;
  }

 private:
  static constexpr int kFewestStepsApart = 16;  // Of one sequence's rests.

  int row_tile_;
  int sequences_ = 0;
  int first_ = 0;
  int resting_ = 0;
};

}  // namespace warploom
