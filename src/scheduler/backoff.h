#pragma once

#include <algorithm>

namespace warploom {

// After a draft of which none was right, a sequence sits out some turns, and longer each time.
class Backoff {
 public:
  // Each call is a turn.
  bool rests() {
    if (rest_ == 0) return false;
    --rest_;
    return true;
  }

  bool will_rest() const { return rest_ > 0; }
  // It rests, and its drafts have hardly ever been right.
  bool has_given_up() const { return will_rest() && record_ <= kHopeless; }

  void note(int accepted) {
    record_ += accepted > 0 ? kWorthOfRight * accepted : -1;
    rest_ = accepted > 0 ? 0 : next_rest_;
    // One right draft may be luck, so it only halves the next rest.
    const int next = accepted == 0 ? 2 * next_rest_ + 1 : next_rest_ / 2;
    next_rest_ = accepted > 1 ? 0 : std::min(next, kLongestRest);
  }

 private:
  static constexpr int kLongestRest = 31;
  static constexpr int kWorthOfRight = 4;
  static constexpr int kHopeless = -5;

  int rest_ = 0;
  int next_rest_ = 0;
  int record_ = 0;
};

}  // namespace warploom
