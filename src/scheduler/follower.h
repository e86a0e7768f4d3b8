// The steps of a model that drafts. Its cache has the target's pages, so it shares their prefixes.
//
// They come between two of the target's steps, one at a time. The first computes the rows that the
// target has, and gives one guess for each sequence that wants any. Each later one adds a row and a
// guess. So they may use the pages of the step that they follow, even of a sequence that has ended.
// Whatever that cache lacks only makes guesses worse.
#pragma once

#include <vector>

#include "backend/step.h"
#include "scheduler/request.h"

namespace warploom {

enum class Drafter : uint8_t {
  kNgram,
  kModel,
  // Heads: row r reads the target's features of row r, with the token that came next.
  kHead,
  kNarrowHead,  // With a vocabulary of its own, so it cannot share the target's noise.
};

class Follower {
 public:
  // One sequence's rows in the next step.
  struct Run {
    RequestId id = 0;
    int slot = 0;
    std::vector<PageId> pages;
    int first_position = 0;
    int prompt_rows = 0;
    std::vector<TokenId> tokens;
    int wanted = 0;    // Guesses.
    int last_row = 0;  // Among `tokens`: the one that gives the next guess.
    SamplingParams sampling;
    std::vector<LogitBias> biases;
    std::vector<TokenId> guesses;
  };

  explicit Follower(Drafter drafter) : drafter_(drafter) {}

  bool is_head() const { return drafter_ == Drafter::kHead || drafter_ == Drafter::kNarrowHead; }
  bool is_busy() const { return !runs_.empty(); }
  void start(std::vector<Run> runs);
  void plan(Step& step) const;  // Which is empty.
  // Returns the runs that have all their guesses.
  std::vector<Run> retire(std::span<const SampleResult> results);

 private:
  Drafter drafter_;
  std::vector<Run> runs_;
};

}  // namespace warploom
