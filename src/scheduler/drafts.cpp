// The scheduler's part in speculation.
#include <algorithm>

#include "scheduler/scheduler.h"

namespace warploom {
namespace {

// Penalties count each sample in the slot.
bool takes_drafts(const Sequence& sequence) {
  return !sequence.sampling.has_penalties() && !sequence.borrower;
}

// From row `first` on. They stay in the page of the row before, so they never preempt.
int room_for_drafts(const Sequence& sequence, int first) {
  return std::min(round_up(first, kPageTokens), sequence.total_rows()) - first;
}

// The last rows of a head read what the target sampled there.
void fill_in_samples(Follower::Run& run, std::span<const SampleResult> samples) {
  const size_t first = run.tokens.size() - samples.size();
  for (size_t i = 0; i < samples.size(); ++i) run.tokens[first + i] = samples[i].token;
}

}  // namespace

// Every sequence that is `due` is left its row.
int Scheduler::drafts_for_each(int due) const {
  const StepLimits& limits = options_.limits;
  const int rows =
      std::min(options_.draft_rows, std::min(limits.rows, limits.outputs) - room_for_prompt());
  return std::min(options_.draft_tokens, rows / std::max(due, 1) - 1);
}

// Up to `count` tokens, for the rows after the one that was just planned.
std::vector<TokenId> Scheduler::guess(Sequence& sequence, int count) const {
  std::vector<TokenId> guesses;
  if (options_.drafter != Drafter::kNgram) {
    if (sequence.guessed_after == sequence.planned_rows) guesses.swap(sequence.guesses);
    guesses.resize(std::min<size_t>(guesses.size(), count));
  } else if (!sequence.backoff.rests()) {
    // Those in flight are guessed only to get past them.
    const int unknown = sequence.planned_rows - sequence.known_tokens();
    guesses = sequence.ngrams.draft(sequence.tokens, unknown + count);
    if (!guesses.empty()) guesses.erase(guesses.begin(), guesses.begin() + unknown);
  }
  return guesses;
}

// Extends the row that was just planned.
void Scheduler::plan_drafts(Sequence& sequence, int most) {
  if (!takes_drafts(sequence)) return;
  const StepOutput sample = step_.outputs.back();
  most = std::min(most, room_for_drafts(sequence, sequence.planned_rows));
  if (sample.mask != kNoMask) {
    const auto spare = options_.limits.slots - std::ssize(sequences_) - draft_masks_;
    most = static_cast<int>(std::min<int64_t>(most, spare));
  }
  if (most < 1) return;
  std::vector<TokenId> drafts = guess(sequence, most);
  if (drafts.empty()) return;
  most = static_cast<int>(drafts.size());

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
    if (sequence.slot != Sequence::kNoSlot && !recurs()) ++sequence.planned_rows;
    Event event{.cached_tokens = sequence.cached_tokens};
    if (sequence.known_tokens() == sequence.total_rows()) event.finish = FinishReason::kLength;
    take_sample(sequence, samples[accepted++], event);
    events_.push_back({sequence.id, std::move(event)});
  }
  sequence.drafts.clear();
  sequence.backoff.note(accepted);
  totals_.accepted_draft_tokens += accepted;
}

// Notes what the follower needs of the step just planned, as its sequences may end meanwhile.
void Scheduler::plan_following() {
  const int most = drafts_for_each(static_cast<int>(running_.size()));
  bool is_wanted = false;
  for (size_t i = 0; const Chunk& chunk : planned_.chunks) {
    const StepSequence& placed = step_.sequences[i++];
    Sequence& sequence = *sequences_.at(chunk.id);
    const int end = placed.first_position + placed.rows;
    const auto pages = step_.pages.begin() + placed.first_page;
    Follower::Run& run =
        planned_.runs.emplace_back(Follower::Run{.id = chunk.id,
                                                 .slot = placed.slot,
                                                 .pages = {pages, pages + pages_for(end)},
                                                 .first_position = placed.first_position,
                                                 .sampling = sequence.sampling});
    if (chunk.samples && most > 0 && takes_drafts(sequence) && !sequence.backoff.rests()) {
      run.wanted = most;
      run.biases = sequence.logit_bias;
    }
    const auto known = sequence.tokens.begin();
    if (follower_.is_head()) {
      run.prompt_rows = placed.prompt_rows;
      const int last = std::min(end + 1, sequence.known_tokens());
      run.tokens.assign(known + std::min(placed.first_position + 1, last), known + last);
      run.tokens.resize(placed.rows);
    } else if (placed.prompt_rows > 0) {
      run.tokens.assign(known + placed.first_position,
                        known + placed.first_position + placed.prompt_rows);
      sequence.followed_rows = placed.first_position + placed.prompt_rows;
    }
    // A head cannot catch up, so it skips rows only of a sequence that it is of no use to.
    const bool keeps_up = follower_.is_head() && !sequence.backoff.has_given_up();
    is_wanted = is_wanted || keeps_up || run.wanted > 0 || placed.prompt_rows > 0;
  }
  if (!is_wanted) planned_.runs.clear();
}

// The step has retired, and `results` are its own.
void Scheduler::start_following(std::span<const SampleResult> results) {
  int spare_rows = options_.limits.rows;
  for (const Follower::Run& run : planned_.runs) spare_rows -= static_cast<int>(run.tokens.size());
  for (size_t i = 0; const Chunk& chunk : planned_.chunks) {
    Follower::Run& run = planned_.runs[i++];
    const auto samples = results.subspan(chunk.scores, (chunk.samples ? 1 : 0) + chunk.drafts);
    results = results.subspan(chunk.scores + samples.size());
    if (follower_.is_head()) fill_in_samples(run, samples);

    const auto found = sequences_.find(run.id);
    if (found == sequences_.end() || found->second->backoff.will_rest()) run.wanted = 0;
    if (run.wanted == 0) continue;
    Sequence& sequence = *found->second;
    const int known = sequence.known_tokens();
    const bool has_page = known <= std::ssize(run.pages) * kPageTokens;
    run.wanted = has_page ? std::clamp(room_for_drafts(sequence, known), 0, run.wanted) : 0;
    if (follower_.is_head()) {
      run.last_row = known - 2 - run.first_position;
    } else if (run.wanted > 0) {
      // It catches up on all that was generated while it rested, as far as the step has room.
      if (run.tokens.empty()) run.first_position = sequence.followed_rows;
      const int rows = std::min(known - sequence.followed_rows, spare_rows);
      const auto first = sequence.tokens.begin() + sequence.followed_rows;
      run.tokens.insert(run.tokens.end(), first, first + rows);
      run.last_row = static_cast<int>(run.tokens.size()) - 1;
      spare_rows -= rows;
      sequence.followed_rows += rows;
      if (sequence.followed_rows < known) run.wanted = 0;
    }
  }
  follower_.start(std::move(planned_.runs));
}

void Scheduler::retire_following(std::span<const SampleResult> results) {
  for (Follower::Run& run : follower_.retire(results)) {
    const auto found = sequences_.find(run.id);
    if (found == sequences_.end()) continue;
    found->second->guesses = std::move(run.guesses);
    found->second->guessed_after = found->second->known_tokens();
  }
}

}  // namespace warploom
