// Decides what each step computes. A state machine without threads, clocks, back end or model.
//
// Order:      requests start by priority, and then as they came. From its start a sequence ages,
//             and priority no longer counts: every running sequence is older than every preempted
//             one, and those resume before any other starts. So only a request that has not started
//             can be overtaken, and for as long as more urgent ones keep coming.
//             Each step gives every decoding sequence a row, and what is left to prompts, in order;
//             so only the youngest running sequence can be in the middle of its prompt. After a
//             step without prompts, Rota may let a few sequences rest. Beside others, a prompt
//             takes fewer rows the deeper it gets, so that its attention does not hold them up.
// Admission:  takes the pages of the whole prompt, and only if what PageForecast foresees still
//             fits: one more page for each sequence that will grow, and the whole course of those
//             with a fixed length. So these do not preempt each other, except that the last few
//             of the queue risk it rather than be left to run alone, and that rests are not
//             foreseen. A sequence also waits while all slots for adapters are of others.
// Preemption: the youngest gives up its pages and is computed again later. The oldest never
//             has to, as the cache holds the longest sequence.
// In flight:  steps run in the order planned, and every planned step runs. So slots and pages are
//             reused at once, and a page is published as soon as its last row is planned and its
//             tokens are known: even the same step may read it.
// Roles:      where given and generated tokens have different bits, a page is shared only if each
//             of its tokens has the same role. A step's prompts then also share a bound on their
//             lengths. The first always fits, and one that is cut short is first in the next step.
// Stages:     a pipeline's first stage cannot see the last one's slots. So a sequence waits until
//             its token has retired, and the sequences that decode are spread over a step for each
//             stage.
// Masks:      depend on the token before, so a step's are filled once it is the oldest in flight,
//             or at once in a pipeline.
// Drafts:     follow a decoding sequence's row while the step has few rows. Where the sequence goes
//             on depends on how many were right, so no step is planned behind one with drafts,
//             except in a pipeline, where the sequence waits anyway. Nor is one planned behind a
//             step that a Follower's come after: one with a prompt or a sequence that wants
//             guesses, and for a head, which needs its features, any that it has not given up on.
// Loans:      a sequence that takes pages is admitted like any other, but then stands aside
//             with its slot and pages until the loan ends, and starts ahead of all that wait. Lent
//             pages cannot be preempted, so even the oldest sequence may have to wait for them.
// Host tier:  a sequence whose prefix is longer there stands aside likewise, until it is copied.
// States:     states.cpp has their policy. A sequence waits a step for a snapshot that is being
//             saved; others may pass it, but leave it a slot. Drafts never enter a state, so those
//             that were right are computed again, ahead of the sequence's next row. Where roles
//             differ, prompts are cut only at page ends, and a step always has room for one page.
#pragma once

#include <deque>
#include <list>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "backend/step.h"
#include "cache/page_pool.h"
#include "scheduler/follower.h"
#include "scheduler/host_tier.h"
#include "scheduler/page_forecast.h"
#include "scheduler/request.h"
#include "scheduler/rota.h"
#include "scheduler/sequence.h"
#include "scheduler/stats.h"

namespace warploom {

inline constexpr int kFewestSnapshots = 2;  // One to start from, and one that moves.
// Where prompts are cut only at page ends, a step has so many more rows and outputs than slots.
inline constexpr int kRoomForAPage = kPageTokens - 1;

struct SchedulerOptions {
  StepLimits limits{};
  int pages = 0;                     // Enough for limits.sequence_tokens.
  int idle_budget = kUnlimitedIdle;  // See IdPool.
  // Not zero if any layer is recurrent: one for each slot, and kFewestSnapshots if any are taken.
  int states = 0;
  int idle_states = kUnlimitedIdle;
  bool prefix_caching = true;
  int host_pages = 0;  // Of the host tier, which needs prefix caching and no handover.
  int host_states = 0;
  int prompt_context_tokens = 0;  // As in Backend,
  int row_tile = 1;               // and so is this.
  int stages = 1;
  std::vector<TokenId> end_tokens;
  int vocabulary = 0;  // Of the model. Only masks need it.
  Handover handover = Handover::kNone;
  int replica = 0;
  Drafter drafter = Drafter::kNgram;  // Any other needs one stage, and no host tier or handover.
  int draft_tokens = 0;               // The most for one sequence in a step.
  int draft_rows = 0;                 // Drafts fill a step up to so many rows.
  int adapter_slots = 0;              // The most adapters among the sequences that have started.
};

struct RequestEvent {
  RequestId id = 0;
  Event event;
};

class Scheduler {
 public:
  explicit Scheduler(SchedulerOptions options);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  // The request has been validated, and its id is never used again.
  void add(RequestId id, Request request);
  // The request's final event, or nothing if it has had it. Its results in flight are dropped.
  std::optional<Event> cancel(RequestId id);
  void end_loan(RequestId id, int written_pages);  // As in LoanEnd.

  // As in HostTier. Any other call may give rise to moves.
  std::optional<PageMove> next_move();
  void end_move();
  bool is_moving() const { return host_ && host_->is_moving(); }
  // Only while it is idle and not moving.
  void forget_prefixes(bool on_host_too);
  bool uses_adapter(AdapterId adapter) const;

  // The next step, valid until the next plan; null if nothing can run before a retire, an add or
  // the end of a loan.
  Step* plan();
  // After a null: a step without rows, for a replica that must keep pace with others.
  Step& plan_nothing();
  // The requests whose first step that was.
  std::span<const RequestId> started() const { return started_; }
  // Whether the masks of the step just planned can be filled already.
  bool knows_last_tokens() const { return options_.stages > 1 || in_flight_.size() == 1; }
  // Fills one of the `masks` of that step, or else of the oldest in flight; each needs that once
  // before its step retires. Calls for different masks may run at once, while no other method does.
  // A failure of the request's constraint is not thrown, but becomes its final event.
  void fill_mask(int index, std::span<MaskWord> masks);
  // Takes the results of the oldest step in flight. The events are valid until the next retire,
  // and the caller may move from them. Each has at most one generated token.
  std::span<RequestEvent> retire(std::span<const SampleResult> results);

  int steps_in_flight() const { return static_cast<int>(in_flight_.size()); }
  bool idle() const { return sequences_.empty() && in_flight_.empty() && !follower_.is_busy(); }
  // After a null: whether there are requests, and none can run until a loan or a move ends.
  bool awaits_loans() const {
    return running_.empty() && !sequences_.empty() && (!lent_.empty() || is_moving());
  }
  SchedulerStats stats() const;
  int states_in_use() const { return pool_.states().in_use(); }

 private:
  using Queue = std::list<Sequence>;  // In the order above.

  // One sequence's part of a step. Its results are the prompt's scores, the sample, and one more
  // for each draft.
  struct Chunk {
    RequestId id = 0;
    int scores = 0;
    bool samples = false;
    bool is_last = false;  // Of the request, unless a stop token ends it earlier.
    int drafts = 0;
  };

  struct PlannedStep {
    std::vector<Chunk> chunks;
    struct Masked {
      RequestId id = 0;
      int masks = 0;  // That are filled together from here on. A draft's has none.
    };
    std::vector<Masked> masked;  // By the index of the mask.
    bool has_drafts = false;
    std::vector<Follower::Run> runs;  // One for each chunk, if it is followed.
    bool is_followers = false;
  };

  struct Lent {
    std::vector<PageId> pages;
    StateId state = kNoState;
  };

  bool recurs() const { return options_.states > 0; }
  bool roles_differ() const { return options_.prompt_context_tokens != 0; }
  bool cuts_at_pages() const { return recurs() && roles_differ(); }
  int room_for_prompt() const { return cuts_at_pages() ? kRoomForAPage : 0; }

  void empty_pools(bool on_host_too);
  bool plan_running();
  void plan_waiting();
  bool make_room(Sequence& sequence, int rows);
  void forecast_running();
  bool has_slot_for(AdapterId adapter) const;
  bool admit(Sequence& sequence, StateId snapshot);
  bool start(Queue& queue, Queue::iterator sequence);
  bool plan_prefill(Sequence& sequence);
  int rows_left_at(int position) const;
  int end_within_prompt_context(const Sequence& sequence, int end) const;
  void plan_rows(Sequence& sequence, int rows);
  int plan_scores(Sequence& sequence, const StepSequence& placed);
  void plan_sample(Sequence& sequence);

  // In drafts.cpp.
  int drafts_for_each(int due) const;
  void plan_drafts(Sequence& sequence, int most);
  void retire_drafts(Sequence& sequence, std::span<const SampleResult> samples);
  std::vector<TokenId> guess(Sequence& sequence, int count) const;
  void plan_following();
  void start_following(std::span<const SampleResult> results);
  void retire_following(std::span<const SampleResult> results);

  // In handover.cpp.
  void lend(Sequence& sequence, int end, int64_t steps, bool is_last);
  void stop_lending(Sequence& sequence);
  void give_pages(Sequence& sequence);
  void ask_for_pages(Sequence& sequence);
  void ask_host(Sequence& sequence);
  bool twin_is_arriving(const Sequence& sequence) const;
  bool plan_arrived(int rows);

  // In states.cpp.
  StateId match_snapshot(Sequence& sequence);
  bool is_being_saved(StateId snapshot) const;
  bool has_states_for(const Sequence& sequence, StateId snapshot) const;
  void take_states(Sequence& sequence, StateId snapshot);
  StateId await_state(Sequence& sequence, int pages);
  int receive_state(Sequence& sequence, int written_pages);
  int end_with_one_snapshot(const Sequence& sequence, int end) const;
  void plan_states(Sequence& sequence, const StepSequence& placed);
  PageEndState choose_snapshot(Sequence& sequence, const StepSequence& placed);
  void forget_latest_snapshot(Sequence& sequence);
  void tie_snapshot(Sequence& sequence);
  void release_states_of_step();
  void release_states(Sequence& sequence);

  Event retire_chunk(Sequence& sequence, const Chunk& chunk, std::span<const SampleResult> results);
  void take_sample(Sequence& sequence, const SampleResult& sample, Event& event);

  Prefix prefix_of(const Sequence& sequence, int tokens) const;
  void publish_pages(Sequence& sequence);
  void release_duplicates();
  void vacate(Sequence& sequence);
  void remove(Queue::iterator sequence);

  SchedulerOptions options_;
  PagePool pool_;
  std::optional<HostTier> host_;
  std::vector<int> free_slots_;
  Queue running_;
  Queue waiting_;
  Queue arriving_;  // Those with an Arrival.
  std::unordered_map<RequestId, Queue::iterator> sequences_;
  std::unordered_map<RequestId, Lent> lent_;
  std::deque<PlannedStep> in_flight_;
  int64_t planned_steps_ = 0;  // Also those without rows.
  Rota rota_;
  Follower follower_{options_.drafter};
  bool last_step_decoded_alone_ = false;
  SchedulerStats totals_;

  // Kept between calls for their capacity.
  Step step_;
  PlannedStep planned_;               // Of step_, while it is planned.
  int prompt_pages_ = 0;              // Of step_, towards prompt_context_tokens.
  int draft_masks_ = 0;               // Of step_.
  std::vector<StateId> read_states_;  // The snapshots of step_, each with a reference.
  std::vector<StateId> saved_states_;
  PageForecast forecast_;
  std::vector<RequestId> started_;
  std::vector<RequestEvent> events_;
  std::vector<PageId> matched_;
  std::vector<PageId> duplicates_;
};

}  // namespace warploom
