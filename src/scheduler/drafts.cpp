// The scheduler's part in speculation.
#include <algorithm>

#include "scheduler/scheduler.h"

namespace warploom {

// Every sequence that is `due` is left its row.
int Scheduler::drafts_for_each(int due) const {
  const StepLimits& limits = options_.limits;
  const int rows = std::min({options_.draft_rows, limits.rows, limits.outputs});
  return std::min(options_.draft_tokens, rows / std::max(due, 1) - 1);
}

// Extends the row that was just planned. Drafts stay in that row's page, so they never preempt.
// Penalties count each sample in the slot, so those sequences take none.
void Scheduler::plan_drafts(Sequence& sequence, int most) {
  if (sequence.sampling.has_penalties() || sequence.borrower) return;
  const int first = sequence.planned_rows;
  const StepOutput sample = step_.outputs.back();
  most = std::min({most, round_up(first, kPageTokens) - first, sequence.total_rows() - first});
  if (sample.mask != kNoMask) {
    const auto spare = options_.limits.slots - std::ssize(sequences_) - draft_masks_;
    most = static_cast<int>(std::min<int64_t>(most, spare));
  }
  if (most < 1) return;
  const int unknown = first - sequence.known_tokens();  // In flight, and guessed only to get past.
  std::vector<TokenId> drafts = sequence.drafter.draft(sequence.tokens, unknown + most);
  if (drafts.empty()) return;
  drafts.erase(drafts.begin(), drafts.begin() + unknown);

  for (const TokenId draft : drafts) {
    StepOutput& output = step_.outputs.emplace_back(sample);
    output.row = static_cast<int32_t>(step_.tokens.size());
    output.position = sequence.planned_rows++;
    step_.tokens.push_back(draft);
    if (sample.mask == kNoMask) continue;
    output.mask = step_.masks++;
    ++planned_.masked[sample.mask].masks;
    planned_.masked.emplace_back();
    ++draft_masks_;
  }
  step_.sequences.back().rows += most;
  planned_.chunks.back().drafts = most;
  planned_.has_drafts = true;
  sequence.checked_drafts = most;
  sequence.drafts = std::move(drafts);
  ++totals_.drafts;
  totals_.draft_tokens += most;
}

// A draft is right if it is what the row before it sampled. Its own row's sample is then the very
// one that the next step would have given. `samples` are of the drafts' rows.
void Scheduler::retire_drafts(Sequence& sequence, std::span<const SampleResult> samples) {
  int accepted = 0;
  while (accepted < sequence.checked_drafts && !events_.back().event.finish &&
         sequence.tokens.back() == sequence.drafts[accepted]) {
    if (sequence.slot != Sequence::kNoSlot) ++sequence.planned_rows;
    Event event{.cached_tokens = sequence.cached_tokens};
    if (sequence.known_tokens() == sequence.total_rows()) event.finish = FinishReason::kLength;
    take_sample(sequence, samples[accepted++], event);
    events_.push_back({sequence.id, std::move(event)});
  }
  sequence.drafts.clear();
  sequence.drafter.note(accepted);
  totals_.accepted_draft_tokens += accepted;
}

}  // namespace warploom
