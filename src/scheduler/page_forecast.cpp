#include "scheduler/page_forecast.h"

#include <algorithm>
#include <ranges>

namespace warploom {
namespace {

// Pages come back when a sequence's last step retires, and by then the next is planned too.
constexpr int kStepsToRetire = 2;

}  // namespace

int PageForecast::add(const Sequence& sequence, const Start& start) {
  const int held = pages_for(start.rows);
  const int needed = pages_for(sequence.total_rows());
  if (!sequence.has_fixed_length) {
    if (held < needed) change(0, 1);
    return kPageTokens;
  }
  for (int page = held; page < needed; ++page) change(page * kPageTokens + 1 - start.rows, 1);
  const int end = start.steps_away + sequence.total_rows() - start.rows + kStepsToRetire;
  change(end, start.shared_pages - needed);
  return end;
}

int PageForecast::peak_within(int steps) const {
  int pages = 0;
  int peak = 0;
  for (const int difference : changes_ | std::views::take(steps + 1)) {
    pages += difference;
    peak = std::max(peak, pages);
  }
  return peak;
}

void PageForecast::change(int step, int pages) {
  if (step >= std::ssize(changes_)) changes_.resize(step + 1);
  changes_[step] += pages;
}

}  // namespace warploom
