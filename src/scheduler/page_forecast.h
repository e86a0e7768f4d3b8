// How many more pages than now the running sequences will hold in the steps to come.
//
// A sequence of fixed length grows by a row each step, and gives its pages back at a known one. Of
// any other, only the next page is foreseen: its max_tokens is usually far beyond where it stops.
#pragma once

#include <vector>

#include "scheduler/sequence.h"

namespace warploom {

class PageForecast {
 public:
  // Where a sequence stands when it begins to decode, or now if it has begun.
  struct Start {
    int rows = 0;          // It holds the pages of these.
    int shared_pages = 0;  // Of those. Its end does not free them.
    int steps_away = 0;    // At most.
  };

  void clear() { changes_.clear(); }

  // Returns for how many steps the sequence was foreseen.
  int add(const Sequence& sequence, const Start& start);

  int peak_within(int steps) const;

 private:
  void change(int step, int pages);

  std::vector<int> changes_;  // By step, where 0 is the one being planned.
};

}  // namespace warploom
