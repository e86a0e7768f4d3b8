// The scheduler's part in recurrent layers. Without any, all of this does nothing.
//
// A started sequence has a state of its own, which each of its steps carries on. It can start only
// at position 0 or from a snapshot, so it computes the cached pages after that again: into pages of
// its own, which are then swapped for the published ones. A step gives it at most one snapshot, at
// the first of these that its rows reach:
//   1. The fork, where its prompt left a cached prefix that had none, as after a system prompt.
//   2. The last page end that a repeat of its prompt can use.
//   3. The last page end of those rows, for after a preemption. Each replaces the one before.
#include <algorithm>
#include <utility>

#include "scheduler/scheduler.h"

namespace warploom {

// Cuts `matched_` back to its last snapshot, and returns that.
StateId Scheduler::match_snapshot(Sequence& sequence) {
  sequence.states.fork_pages = sequence.was_preempted ? 0 : static_cast<int>(matched_.size());
  matched_.resize(pool_.states().resumable(matched_));
  return matched_.empty() ? kNoState : pool_.states().snapshot_of(matched_.back());
}

bool Scheduler::is_being_saved(StateId snapshot) const {
  return std::ranges::find(saved_states_, snapshot) != saved_states_.end();
}

bool Scheduler::has_states_for(const Sequence& sequence, StateId snapshot) const {
  const StatePool& pool = pool_.states();
  const int needed = 1 + (pool.is_idle(snapshot) ? 1 : 0) + (sequence.borrower || host_ ? 1 : 0);
  return !recurs() || needed <= pool.available();
}

// At its admission, once it has its pages.
void Scheduler::take_states(Sequence& sequence, StateId snapshot) {
  if (!recurs()) return;
  StatePool& pool = pool_.states();
  SequenceStates& states = sequence.states;
  states.from = pool.retain(snapshot);
  states.own = pool.allocate();
  const int pages = sequence.reusable_prompt_pages();
  if (!sequence.borrower || options_.handover != Handover::kGives || pages == 0) return;
  states.moving = {sequence.published_pages == pages ? pool.retain(snapshot) : pool.allocate(),
                   pages};
}

// Its pages up to `pages` are to be written by another thread. Returns the state for that, too.
StateId Scheduler::await_state(Sequence& sequence, int pages) {
  if (recurs()) sequence.states.moving = {pool_.states().allocate(), pages};
  return sequence.states.moving.state;
}

// Returns how many of the pages that were written it can use. They are yet to be published.
int Scheduler::receive_state(Sequence& sequence, int written_pages) {
  if (!recurs()) return written_pages;
  StatePool& pool = pool_.states();
  SequenceStates& states = sequence.states;
  const PageEndState arrived = std::exchange(states.moving, {});
  if (sequence.published_pages + written_pages != arrived.pages) {
    pool.release(arrived.state);
    return 0;
  }
  pool.release(std::exchange(states.from, arrived.state));
  if (options_.prefix_caching) states.untied = {pool.retain(arrived.state), arrived.pages};
  return written_pages;
}

int Scheduler::end_with_one_snapshot(const Sequence& sequence, int end) const {
  const int fork = sequence.states.fork_pages * kPageTokens;
  const int repeat = sequence.reusable_prompt_pages() * kPageTokens;
  const bool has_both = sequence.planned_rows < fork && fork < repeat && repeat <= end;
  return has_both ? repeat - kPageTokens : end;
}

// For the rows that were just placed, once their pages are published.
void Scheduler::plan_states(Sequence& sequence, const StepSequence& placed) {
  if (!recurs()) return;
  SequenceStates& states = sequence.states;
  StateUse use{.from = placed.first_position > 0 ? states.own : kNoState,
               .kept = {states.own, placed.rows}};
  if (states.from != kNoState) {
    use.from = read_states_.emplace_back(std::exchange(states.from, kNoState));
  }
  if (const auto [state, pages] = choose_snapshot(sequence, placed); state != kNoState) {
    use.snapshot = {saved_states_.emplace_back(state), pages * kPageTokens - placed.first_position};
    if (options_.prefix_caching) states.untied = {pool_.states().retain(state), pages};
    tie_snapshot(sequence);
  }
  step_.states.push_back(use);
}

// The caller gets a reference to it.
PageEndState Scheduler::choose_snapshot(Sequence& sequence, const StepSequence& placed) {
  const int first = placed.first_position / kPageTokens;
  const int last = sequence.planned_rows / kPageTokens;
  if (first == last) return {};
  StatePool& pool = pool_.states();
  SequenceStates& states = sequence.states;
  const auto is_reached = [&](int pages) { return first < pages && pages <= last; };
  if (is_reached(states.moving.pages)) {
    return {pool.retain(states.moving.state), states.moving.pages};
  }
  if (!options_.prefix_caching) return {};

  const int repeat = sequence.reusable_prompt_pages();
  const int lasting = is_reached(states.fork_pages) ? states.fork_pages : repeat;
  const int pages = is_reached(lasting) ? lasting : last;
  if (pages <= sequence.published_pages &&
      pool.snapshot_of(sequence.pages[pages - 1]) != kNoState) {
    return {};
  }
  if (pages != lasting) {
    // Where roles differ, no later prompt can use it. Each sequence takes a page before its next.
    const bool may_be_preempted = pool_.available() <= 2 * std::ssize(running_);
    if (roles_differ() && !may_be_preempted) return {};
    forget_latest_snapshot(sequence);
    if (pool.available() > 0) states.latest_pages = pages;
  }
  return pool.available() > 0 ? PageEndState{pool.allocate(), pages} : PageEndState{};
}

void Scheduler::forget_latest_snapshot(Sequence& sequence) {
  const int pages = std::exchange(sequence.states.latest_pages, 0);
  if (pages == 0 || pages > sequence.published_pages) return;
  pool_.states().forget(sequence.pages[pages - 1]);
}

void Scheduler::tie_snapshot(Sequence& sequence) {
  const auto [state, pages] = sequence.states.untied;
  if (state == kNoState || pages > sequence.published_pages) return;
  pool_.states().tie(sequence.pages[pages - 1], state);
  pool_.states().release(state);
  sequence.states.untied = {};
}

// Once it is planned. Later steps may read or overwrite them.
void Scheduler::release_states_of_step() {
  for (std::vector<StateId>* states : {&read_states_, &saved_states_}) {
    for (const StateId state : *states) pool_.states().release(state);
    states->clear();
  }
}

void Scheduler::release_states(Sequence& sequence) {
  SequenceStates& states = sequence.states;
  for (const StateId state : {states.own, states.from, states.untied.state, states.moving.state}) {
    pool_.states().release(state);
  }
  states = {.latest_pages = states.latest_pages};
}

}  // namespace warploom
