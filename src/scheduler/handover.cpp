// The scheduler's side of loan.h.
#include <algorithm>
#include <utility>

#include "scheduler/scheduler.h"

namespace warploom {

// Lends the pages from `sequence.lent_pages` to `end`.
void Scheduler::lend(Sequence& sequence, int end, int64_t steps, bool is_last) {
  if (!sequence.borrower) return;
  const int first = std::exchange(sequence.lent_pages, end);
  Loan loan{options_.replica, sequence.id, first, {}, steps, is_last};
  for (int index = first; index < end; ++index) {
    const PageId page = sequence.pages[index];
    pool_.retain(page);
    lent_[sequence.id].pages.push_back(page);
    loan.pages.push_back(page);
  }
  if (const auto [state, pages] = sequence.states.moving; end > first && end == pages) {
    loan.state = lent_[sequence.id].state = pool_.states().retain(state);
  }
  sequence.borrower(std::move(loan));
  if (is_last) sequence.borrower = nullptr;
}

void Scheduler::stop_lending(Sequence& sequence) { lend(sequence, sequence.lent_pages, 0, true); }

// While a step is planned, which has rows of the sequence.
void Scheduler::give_pages(Sequence& sequence) {
  const int all = sequence.reusable_prompt_pages();
  const int end = std::min(sequence.planned_rows / kPageTokens, all);
  if (end > sequence.lent_pages || end == all) lend(sequence, end, planned_steps_ + 1, end == all);
  if (end == all) pool_.states().release(std::exchange(sequence.states.moving, {}).state);
}

// At its admission. The steps before may still use the pages for their last owners.
void Scheduler::ask_for_pages(Sequence& sequence) {
  const int end = sequence.reusable_rows() / kPageTokens;
  sequence.lent_pages = sequence.published_pages;
  if (end > sequence.lent_pages) {
    sequence.arrival = Sequence::Arrival::kPending;
    await_state(sequence, end);
  }
  lend(sequence, end, planned_steps_, true);
}

// Likewise.
void Scheduler::ask_host(Sequence& sequence) {
  HostTier& host = host_.value();
  const std::vector<PageId> found = host.find(prefix_of(sequence, sequence.reusable_rows()));
  const auto end = static_cast<int>(found.size());
  if (end <= sequence.published_pages) return;
  sequence.arrival = Sequence::Arrival::kPending;
  host.restore(found,
               {sequence.id, sequence.pages, sequence.published_pages, await_state(sequence, end)},
               planned_steps_);
}

// The samples of one prompt take its pages once, and then find them cached.
bool Scheduler::twin_is_arriving(const Sequence& sequence) const {
  if ((!sequence.borrower && !host_) || !options_.prefix_caching) return false;
  return std::ranges::any_of(arriving_, [&](const Sequence& other) {
    return other.tokens == sequence.tokens && other.cache_salt == sequence.cache_salt &&
           other.adapter == sequence.adapter;
  });
}

// Returns whether others may join. They have their slots and pages, so only rows can be short.
bool Scheduler::plan_arrived(int rows) {
  for (auto next = arriving_.begin(); next != arriving_.end();) {
    const auto sequence = next++;
    if (sequence->arrival == Sequence::Arrival::kPending) continue;
    if (std::ssize(step_.tokens) >= rows) return false;
    sequence->arrival = Sequence::Arrival::kNone;
    if (!start(arriving_, sequence)) return false;
  }
  return true;
}

void Scheduler::end_loan(RequestId id, int written_pages) {
  if (const auto lent = lent_.extract(id)) {
    pool_.release(lent.mapped().pages);
    pool_.states().release(lent.mapped().state);
  }
  const auto found = sequences_.find(id);
  if (found == sequences_.end()) return;
  Sequence& sequence = *found->second;
  sequence.borrower = nullptr;
  if (sequence.arrival != Sequence::Arrival::kPending) {
    return pool_.states().release(std::exchange(sequence.states.moving, {}).state);
  }
  sequence.arrival = Sequence::Arrival::kDone;
  sequence.planned_rows += receive_state(sequence, written_pages) * kPageTokens;
  if (!sequence.was_preempted) sequence.cached_tokens = sequence.planned_rows;
  publish_pages(sequence);
  release_duplicates();
}

std::optional<PageMove> Scheduler::next_move() {
  return host_ ? host_->next_move(planned_steps_ - steps_in_flight()) : std::nullopt;
}

void Scheduler::end_move() {
  const std::optional<LoanEnd> restored = host_.value().end_move();
  if (!restored) return;
  totals_.host_cached_tokens += int64_t{restored->written_pages} * kPageTokens;
  end_loan(restored->id, restored->written_pages);
}

}  // namespace warploom
