// Feeds random sequences through latent attention, and knows what should come out.
#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"

namespace warploom {

struct LatentSetup {
  int heads;
  LatentShape shape;
  bool climbs =
      false;  // Scores start far below zero, and rise and fall by far more than they vary.
  bool stacked = false;  // Latents and queries are columns of one matrix.
  Quantization reader = Quantization::kNone;

  int latent_cols() const { return shape.rank + shape.rotary; }
  int query_cols() const { return heads * (shape.plain + shape.rotary); }
  int out_cols() const { return heads * shape.value; }
};

struct LatentSequence {
  int length;
  int prompt = 0;  // Positions from here on are generated.
  // Positions before it are in the cache when the steps begin, and have no results.
  int first = 0;
  std::vector<int> chunks{1 << 20};  // Its rows in each step, cyclically.
  int text = 0;                      // Sequences with the same one have the same inputs.
  int shared_pages = 0;              // Its first pages are those of the first sequence.
};

using LatentSequences = std::vector<LatentSequence>;

class LatentRunner {
 public:
  // For any steps of these sequences, or of some of them.
  LatentRunner(const LatentSetup& setup, const LatentSequences& sequences);

  // In the second layer of a cache that starts full of NaN. All sequences advance in every step.
  // Returns each one's results, [length - first, heads * value].
  std::vector<std::vector<float>> attend(const LatentSequences& sequences);

  const Codes& codes() const { return out_.codes; }

  // What the cache holds of a text, if nothing is rounded: [length, rank + rotary]
  std::vector<double> cached(int text, int length) const;
  std::vector<double> reference(const std::vector<double>& cache, int text, int position,
                                int head) const;

 private:
  std::vector<float> latent_of(int text, int position) const;
  std::vector<float> query_of(int text, int position, int head) const;
  void rotate(double* values, int position) const;

  void append(Step& step, const LatentSequence& sequence, int slot, int first, int rows) const;
  void run(const Step& step);
  void poison_cache(bool as_prompt);
  void store_context(const LatentSequence& sequence, int slot);
  void assign_pages(const LatentSequences& sequences);

  LatentSetup setup_;
  float scale_;
  std::vector<float> frequencies_;
  std::vector<float> norm_;
  std::vector<float> expansion_;

  int pages_ = 0;
  std::vector<std::vector<PageId>> page_tables_;  // Of the sequences in `attend`.
  std::unique_ptr<Backend> backend_;
  Matrix queries_;
  Matrix latents_;
  Matrix out_;
};

}  // namespace warploom
