#include "scheduler/scheduler.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <set>
#include <utility>

#include "base/error.h"

namespace warploom {
namespace {

// A batch this many times smaller than a full one wastes more time, in reading the weights for few
// rows, than it takes to compute its sequences twice.
constexpr int kThinBatchRatio = 8;

// From about this position on, a row's attention costs as much as all its other work.
constexpr int kDeepTokens = 16384;
constexpr int kFewestDeepRows =
    2 * kPageTokens;  // For a step's first prompt. A page ends within them.

template <typename Container>
int count(const Container& container) {
  return static_cast<int>(container.size());
}

void clear(Step& step) {
  step.sequences.clear();
  step.tokens.clear();
  step.pages.clear();
  step.outputs.clear();
  step.biases.clear();
  step.resets.clear();
  step.history.clear();
  step.adapters.clear();
  step.states.clear();
  step.masks = 0;
  step.drafts = false;
}

bool has_rows_left(const Sequence& sequence) {
  return sequence.planned_rows < sequence.total_rows();
}

// Prompt logprobs are reported even if the request wants none for what it generates.
int top_logprobs_of_prompt(const Sequence& sequence) {
  return std::max(sequence.sampling.top_logprobs, 0);
}

ScoredToken scored_token(const SampleResult& result, int top_logprobs) {
  if (top_logprobs == kNoLogprobs) return {.token = result.token};
  return {.token = result.token,
          .logprob = result.logprob,
          .top = {result.top, result.top + top_logprobs},
          .rank = result.rank};
}

}  // namespace

Scheduler::Scheduler(SchedulerOptions options)
    : options_(std::move(options)),
      pool_(0),
      free_slots_(options_.limits.slots),
      rota_(options_.stages == 1 ? options_.row_tile : 1) {
  const StepLimits& limits = options_.limits;
  if (limits.slots < 1 || limits.rows < 1 || limits.outputs < limits.slots ||
      options_.pages < pages_for(limits.sequence_tokens)) {
    throw Error("{} slots, {} rows, {} outputs and {} pages cannot run sequences of {} tokens",
                limits.slots, limits.rows, limits.outputs, options_.pages, limits.sequence_tokens);
  }
  if (const int bound = options_.prompt_context_tokens;
      bound != 0 && bound / kPageTokens < pages_for(limits.sequence_tokens)) {
    throw Error("a step with {} tokens of prompts cannot run one of {}", bound,
                limits.sequence_tokens);
  }
  const bool moves = options_.host_pages > 0 || options_.handover != Handover::kNone;
  if (recurs() && options_.states < limits.slots + (moves ? kFewestSnapshots : 0)) {
    throw Error("{} states cannot serve {} slots", options_.states, limits.slots);
  }
  if (cuts_at_pages() && std::min(limits.rows, limits.outputs) < limits.slots + kRoomForAPage) {
    throw Error("{} rows and {} outputs have no room for a page beside {} slots", limits.rows,
                limits.outputs, limits.slots);
  }
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
  empty_pools(true);
}

void Scheduler::empty_pools(bool on_host_too) {
  pool_ = PagePool(options_.pages, options_.idle_budget,
                   StatePool(options_.states, options_.idle_states));
  if (options_.host_pages == 0 || !on_host_too) return;
  host_.emplace(options_.replica, options_.host_pages, options_.host_states, pool_);
}

void Scheduler::add(RequestId id, Request request) {
  const auto ahead = std::find_if(waiting_.rbegin(), waiting_.rend(), [&](const Sequence& other) {
    return other.was_preempted || other.priority <= request.priority;
  });
  const auto sequence =
      waiting_.emplace(ahead.base(), id, std::move(request), options_.limits.sequence_tokens,
                       options_.end_tokens, options_.vocabulary);
  sequences_.emplace(id, sequence);
  lend(*sequence, 0, 0, false);
}

std::optional<Event> Scheduler::cancel(RequestId id) {
  const auto found = sequences_.find(id);
  if (found == sequences_.end()) return std::nullopt;
  const int cached_tokens = found->second->cached_tokens;
  remove(found->second);
  return Event{.cached_tokens = cached_tokens, .finish = FinishReason::kCancelled};
}

void Scheduler::forget_prefixes(bool on_host_too) {
  if (!idle() || is_moving()) throw Error("the cache was reset while it was in use");
  empty_pools(on_host_too);
}

bool Scheduler::uses_adapter(AdapterId adapter) const {
  return std::ranges::any_of(sequences_,
                             [&](const auto& entry) { return entry.second->adapter == adapter; });
}

SchedulerStats Scheduler::stats() const {
  SchedulerStats stats = totals_;
  stats.waiting = count(waiting_) + count(arriving_);
  stats.running = count(running_);
  stats.pages_in_use = pool_.in_use();
  stats.total_pages = options_.pages;
  return stats;
}

Step* Scheduler::plan() {
  clear(step_);
  planned_.chunks.clear();
  planned_.masked.clear();
  planned_.has_drafts = planned_.is_followers = false;
  planned_.runs.clear();
  prompt_pages_ = draft_masks_ = 0;
  started_.clear();
  if (options_.stages == 1 && !in_flight_.empty()) {
    const PlannedStep& last = in_flight_.back();
    if (last.has_drafts || !last.runs.empty() || last.is_followers) return nullptr;
  }
  if (follower_.is_busy()) {
    follower_.plan(step_);
    in_flight_.push_back({.is_followers = true});
    return &step_;
  }
  if (plan_running() || running_.empty()) plan_waiting();
  release_duplicates();
  release_states_of_step();
  if (planned_.chunks.empty()) return nullptr;
  if (options_.drafter != Drafter::kNgram) plan_following();
  last_step_decoded_alone_ = step_.tokens.size() == step_.sequences.size();
  in_flight_.push_back(std::exchange(planned_, {}));
  ++totals_.steps;
  ++planned_steps_;
  return &step_;
}

Step& Scheduler::plan_nothing() {
  in_flight_.emplace_back();
  ++planned_steps_;
  return step_;
}

// Returns whether others may join. A sequence joins only a step with a row to spare, so there is
// always a row, and an output, for each that decodes in one stage.
bool Scheduler::plan_running() {
  const auto due = static_cast<int>(std::ranges::count_if(running_, has_rows_left));
  rota_.start_step(last_step_decoded_alone_ ? due : 0);
  const int most = std::min(ceil_div(due, options_.stages), options_.limits.rows);
  const int drafts = drafts_for_each(due);
  int index = 0;
  for (Sequence& sequence : running_) {
    if (!has_rows_left(sequence)) continue;
    if (!sequence.decoding) return plan_prefill(sequence);
    if (rota_.rests(index++) || count(step_.sequences) == most) continue;
    if (options_.stages > 1 && sequence.planned_rows >= sequence.known_tokens()) continue;
    // It has more than one row if it catches up on drafts. Each that is still due keeps its own.
    const int room =
        std::max(options_.limits.rows - room_for_prompt() - count(step_.tokens) - (due - index), 1);
    const int rows = std::clamp(sequence.known_tokens() - sequence.planned_rows, 1, room);
    if (!make_room(sequence, rows)) return false;
    plan_rows(sequence, rows);
    if (drafts > 0 && room > rows) plan_drafts(sequence, std::min(drafts, room - rows));
  }
  return true;
}

void Scheduler::plan_waiting() {
  const int rows = options_.limits.rows - rota_.resting();
  if (!plan_arrived(rows) || waiting_.empty() || free_slots_.empty()) return;
  forecast_running();
  auto next = waiting_.begin();
  int passed = 0;
  while (next != waiting_.end() && count(free_slots_) > passed && count(step_.tokens) < rows) {
    const auto sequence = next++;
    if (twin_is_arriving(*sequence)) continue;
    // Preempted with a result in flight: its last token, or its end, is not known yet.
    if (sequence->steps_in_flight > 0 || !has_slot_for(sequence->adapter)) return;
    pool_.match(prefix_of(*sequence, sequence->reusable_rows()), matched_);
    const StateId snapshot = recurs() ? match_snapshot(*sequence) : kNoState;
    if (is_being_saved(snapshot)) {
      if (sequence->was_preempted) return;
      ++passed;
      continue;
    }
    if (!admit(*sequence, snapshot)) return;
    if (sequence->arrival == Sequence::Arrival::kPending) {
      arriving_.splice(arriving_.end(), waiting_, sequence);
    } else if (!start(waiting_, sequence)) {
      return;
    }
  }
}

// Returns whether others may join.
bool Scheduler::start(Queue& queue, Queue::iterator sequence) {
  if (!sequence->was_preempted) started_.push_back(sequence->id);
  running_.splice(running_.end(), queue, sequence);
  return plan_prefill(*sequence);
}

// Finds a page for the next rows. Returns false if the sequence itself had to go. No victim is in
// the step yet, since steps are filled oldest first.
bool Scheduler::make_room(Sequence& sequence, int rows) {
  if (sequence.planned_rows + rows <= count(sequence.pages) * kPageTokens) return true;
  while (pool_.available() == 0) {
    Sequence& youngest = running_.back();
    stop_lending(youngest);
    vacate(youngest);
    youngest.was_preempted = true;
    waiting_.splice(waiting_.begin(), running_, std::prev(running_.end()));
    ++totals_.preemptions;
    if (&youngest == &sequence) return false;
  }
  sequence.pages.push_back(pool_.allocate());
  return true;
}

// None that runs is in the middle of its prompt. Shared pages come first, as a holder has the
// ancestors too.
void Scheduler::forecast_running() {
  forecast_.clear();
  const auto add = [&](const Sequence& sequence, int rows) {
    const auto own = std::ranges::partition_point(
        sequence.pages, [&](PageId page) { return pool_.is_shared(page); });
    forecast_.add(sequence,
                  {.rows = rows, .shared_pages = static_cast<int>(own - sequence.pages.begin())});
  };
  for (const Sequence& sequence : running_) add(sequence, sequence.planned_rows);
  for (const Sequence& sequence : arriving_) add(sequence, sequence.known_tokens());
}

bool Scheduler::has_slot_for(AdapterId adapter) const {
  if (adapter == kNoAdapter) return true;
  std::set<AdapterId> others;
  for (const Queue* queue : {&running_, &arriving_}) {
    for (const Sequence& sequence : *queue) {
      if (sequence.adapter == adapter) return true;
      if (sequence.adapter != kNoAdapter) others.insert(sequence.adapter);
    }
  }
  return count(others) < options_.adapter_slots;
}

// With `matched_`. A refused sequence stays in the forecast, so no other may be tried in this step.
bool Scheduler::admit(Sequence& sequence, StateId snapshot) {
  if (!has_states_for(sequence, snapshot)) return false;
  const int pages = pages_for(sequence.known_tokens());
  const auto shared = static_cast<int>(
      std::ranges::count_if(matched_, [&](PageId page) { return pool_.is_in_use(page); }));
  const int prompt_rows = sequence.known_tokens() - count(matched_) * kPageTokens;
  const int rows_a_step = std::max(options_.limits.rows - count(running_), 1);
  const int steps = forecast_.add(sequence, {.rows = sequence.known_tokens(),
                                             .shared_pages = shared,
                                             .steps_away = ceil_div(prompt_rows, rows_a_step)});
  const bool few_wait = count(waiting_) * kThinBatchRatio <= count(running_);
  const int peak = forecast_.peak_within(few_wait ? std::min(steps, kPageTokens) : steps);
  if (pages - shared + peak > pool_.available()) return false;

  sequence.slot = free_slots_.back();
  free_slots_.pop_back();
  sequence.pages = matched_;
  for (const PageId page : matched_) pool_.retain(page);
  while (count(sequence.pages) < pages) sequence.pages.push_back(pool_.allocate());
  sequence.published_pages = count(matched_);
  sequence.planned_rows = sequence.followed_rows = count(matched_) * kPageTokens;
  if (!sequence.was_preempted) {
    sequence.cached_tokens = sequence.planned_rows;
    totals_.prompt_tokens += sequence.prompt_tokens;
    if (options_.prefix_caching) totals_.queried_tokens += sequence.prompt_tokens;
    totals_.cached_tokens += sequence.planned_rows;
  }
  take_states(sequence, snapshot);
  if (sequence.borrower && options_.handover == Handover::kTakes) {
    ask_for_pages(sequence);
  } else if (host_) {
    ask_host(sequence);
  }
  return true;
}

// Plans as many of the known tokens as the step has room for. Returns whether that was all.
bool Scheduler::plan_prefill(Sequence& sequence) {
  const StepLimits& limits = options_.limits;
  const int known = sequence.known_tokens();
  int end = std::min(known, sequence.planned_rows + rows_left_at(sequence.planned_rows));
  end = end_with_one_snapshot(sequence, end_within_prompt_context(sequence, end));

  int spare_outputs = limits.outputs - count(step_.outputs);
  const int scores = std::max(std::min(end, sequence.score_end) - sequence.score_from, 0);
  if (scores > spare_outputs) end = sequence.score_from + spare_outputs;
  spare_outputs -= scores;

  const bool history_fits =
      !sequence.sampling.has_penalties() || count(step_.history) + known <= limits.sequence_tokens;
  if (end == known && sequence.max_tokens > 0 && (spare_outputs == 0 || !history_fits)) --end;
  if (cuts_at_pages() && end < sequence.prompt_tokens) end -= end % kPageTokens;

  if (end > sequence.planned_rows) plan_rows(sequence, end - sequence.planned_rows);
  return end == known;
}

int Scheduler::rows_left_at(int position) const {
  const int rows = options_.limits.rows;
  const int taken = count(step_.tokens);
  if (taken == 0 || position <= kDeepTokens) return rows - taken;
  const auto deep_rows = static_cast<int>(int64_t{rows} * kDeepTokens / position);
  const int fewest =
      std::ranges::any_of(step_.sequences, &StepSequence::prompt_rows) ? 0 : kFewestDeepRows;
  return std::min(rows - taken, std::max(deep_rows - taken, fewest));
}

int Scheduler::end_within_prompt_context(const Sequence& sequence, int end) const {
  if (!roles_differ() || sequence.planned_rows >= sequence.prompt_tokens) return end;
  const int room = (options_.prompt_context_tokens / kPageTokens - prompt_pages_) * kPageTokens;
  return std::min(end, sequence.prompt_tokens) <= room ? end : room;
}

void Scheduler::plan_rows(Sequence& sequence, int rows) {
  const int prompt_rows = std::clamp(sequence.prompt_tokens - sequence.planned_rows, 0, rows);
  if (prompt_rows > 0) prompt_pages_ += pages_for(sequence.planned_rows + prompt_rows);
  const StepSequence placed{.slot = sequence.slot,
                            .first_row = count(step_.tokens),
                            .rows = rows,
                            .first_position = sequence.planned_rows,
                            .first_page = count(step_.pages),
                            .prompt_rows = prompt_rows};
  const int end = placed.first_position + rows;
  step_.sequences.push_back(placed);
  if (sequence.adapter != kNoAdapter || !step_.adapters.empty()) {
    step_.adapters.resize(step_.sequences.size(), kNoAdapter);
    step_.adapters.back() = sequence.adapter;
  }
  if (end > sequence.known_tokens()) {
    step_.tokens.push_back(kTokenFromSlot);
  } else {
    step_.tokens.insert(step_.tokens.end(), sequence.tokens.begin() + placed.first_position,
                        sequence.tokens.begin() + end);
  }
  step_.pages.insert(step_.pages.end(), sequence.pages.begin(),
                     sequence.pages.begin() + pages_for(end));
  sequence.planned_rows = end;

  const Chunk chunk{.id = sequence.id,
                    .scores = plan_scores(sequence, placed),
                    .samples = end >= sequence.known_tokens() && sequence.max_tokens > 0,
                    .is_last = end == sequence.total_rows()};
  if (chunk.samples) plan_sample(sequence);
  planned_.chunks.push_back(chunk);
  ++sequence.steps_in_flight;
  publish_pages(sequence);
  plan_states(sequence, placed);
  if (sequence.borrower) give_pages(sequence);
}

int Scheduler::plan_scores(Sequence& sequence, const StepSequence& placed) {
  const int first = sequence.score_from;
  for (const int end = std::min(sequence.planned_rows, sequence.score_end);
       sequence.score_from < end; ++sequence.score_from) {
    const int position = sequence.score_from;
    step_.outputs.push_back(
        {.row = placed.first_row + position - placed.first_position,
         .slot = sequence.slot,
         .position = position,
         .given = sequence.tokens[position + 1],
         .params = {.temperature = 0, .top_logprobs = top_logprobs_of_prompt(sequence)}});
  }
  return sequence.score_from - first;
}

// Samples from the step's last row.
void Scheduler::plan_sample(Sequence& sequence) {
  if (!sequence.decoding && sequence.sampling.has_penalties()) {
    step_.resets.push_back({.slot = sequence.slot,
                            .first_token = count(step_.history),
                            .prompt_tokens = sequence.prompt_tokens,
                            .generated_tokens = sequence.known_tokens() - sequence.prompt_tokens});
    step_.history.insert(step_.history.end(), sequence.tokens.begin(), sequence.tokens.end());
  }
  sequence.decoding = true;
  step_.outputs.push_back({.row = count(step_.tokens) - 1,
                           .slot = sequence.slot,
                           .position = sequence.planned_rows - 1,
                           .given = kSampleToken,
                           .first_bias = count(step_.biases),
                           .biases = count(sequence.logit_bias),
                           .params = sequence.sampling});
  step_.biases.insert(step_.biases.end(), sequence.logit_bias.begin(), sequence.logit_bias.end());
  if (sequence.filter.applies_after(sequence.planned_rows - sequence.prompt_tokens)) {
    step_.outputs.back().mask = step_.masks++;
    planned_.masked.push_back({sequence.id, 1});
  }
}

void Scheduler::fill_mask(int index, std::span<MaskWord> masks) {
  const PlannedStep& step = options_.stages > 1 ? in_flight_.back() : in_flight_.front();
  const auto [id, own] = step.masked[index];
  const size_t words = mask_words(options_.vocabulary);
  masks = masks.subspan(index * words, own * words);
  const auto found = sequences_.find(id);
  if (own == 0 || found == sequences_.end()) {
    for (int i = 0; i < own; ++i) allow_all(masks.subspan(i * words, words), options_.vocabulary);
    return;
  }
  Sequence& sequence = *found->second;
  const auto generated = std::span(sequence.tokens).subspan(sequence.prompt_tokens);
  sequence.filter.fill(generated, sequence.stop_tokens, masks.first(words));
  if (own == 1) return;
  sequence.checked_drafts =
      sequence.filter.fill_ahead(generated, sequence.drafts, sequence.stop_tokens, masks);
}

std::span<RequestEvent> Scheduler::retire(std::span<const SampleResult> results) {
  if (in_flight_.empty()) throw Error("a step was retired that had not been planned");
  planned_ = std::move(in_flight_.front());
  in_flight_.pop_front();
  events_.clear();
  if (planned_.is_followers) retire_following(results);
  const std::span<const SampleResult> all_results = results;
  for (const Chunk& chunk : planned_.chunks) {
    const size_t outputs = chunk.scores + (chunk.samples ? 1 : 0);
    if (outputs + chunk.drafts > results.size()) {
      throw Error("a step returned fewer results than it had outputs");
    }
    const auto own_results = results.first(outputs);
    const auto of_drafts = results.subspan(outputs, chunk.drafts);
    results = results.subspan(outputs + chunk.drafts);

    const auto found = sequences_.find(chunk.id);
    if (found == sequences_.end()) continue;  // Stopped or cancelled since the step was planned.
    Sequence& sequence = *found->second;
    if (sequence.slot != Sequence::kNoSlot) sequence.planned_rows -= chunk.drafts;
    Event event = retire_chunk(sequence, chunk, own_results);
    if (!event.finish && outputs == 0) continue;
    events_.push_back({chunk.id, std::move(event)});
    if (chunk.drafts > 0) retire_drafts(sequence, of_drafts);
    if (events_.back().event.finish) remove(found->second);
  }
  if (!planned_.runs.empty()) start_following(all_results);
  release_duplicates();
  return events_;
}

Event Scheduler::retire_chunk(Sequence& sequence, const Chunk& chunk,
                              std::span<const SampleResult> results) {
  --sequence.steps_in_flight;
  Event event{.cached_tokens = sequence.cached_tokens};
  event.prompt.reserve(chunk.scores);
  for (const SampleResult& result : results.first(chunk.scores)) {
    event.prompt.push_back(scored_token(result, top_logprobs_of_prompt(sequence)));
  }
  if (chunk.is_last) event.finish = FinishReason::kLength;
  if (!chunk.samples) return event;
  if (const auto& ending = sequence.filter.ending()) {  // What was sampled is then dropped.
    event.finish = ending->reason;
    event.error = ending->error;
    event.request_at_fault = ending->reason == FinishReason::kError;
  } else {
    take_sample(sequence, results.back(), event);
  }
  return event;
}

void Scheduler::take_sample(Sequence& sequence, const SampleResult& sample, Event& event) {
  ++totals_.generated_tokens;
  event.generated.push_back(scored_token(sample, sequence.sampling.top_logprobs));
  if (sequence.stops_at(sample.token)) event.finish = FinishReason::kStop;
  sequence.tokens.push_back(sample.token);
  publish_pages(sequence);
}

Prefix Scheduler::prefix_of(const Sequence& sequence, int tokens) const {
  Prefix prefix{.tokens = std::span(sequence.tokens).first(tokens),
                .salt = sequence.cache_salt,
                .adapter = sequence.adapter};
  if (roles_differ()) prefix.generated_from = sequence.prompt_tokens;
  return prefix;
}

// A page that equals an older one is swapped for it, which later steps cannot notice: a row has the
// same bits wherever it was computed.
void Scheduler::publish_pages(Sequence& sequence) {
  if (!options_.prefix_caching) return;
  const int full_pages = std::min(sequence.planned_rows, sequence.known_tokens()) / kPageTokens;
  for (; sequence.published_pages < full_pages; ++sequence.published_pages) {
    const size_t index = sequence.published_pages;
    PageId& page = sequence.pages[index];
    const PageId published = pool_.publish(prefix_of(sequence, sequence.known_tokens()),
                                           std::span(sequence.pages).first(index + 1));
    if (published == page) continue;
    pool_.retain(published);
    duplicates_.push_back(std::exchange(page, published));
  }
  tie_snapshot(sequence);
}

// Not while a step is being planned: it may still write them.
void Scheduler::release_duplicates() {
  pool_.release(duplicates_);
  duplicates_.clear();
}

void Scheduler::vacate(Sequence& sequence) {
  free_slots_.push_back(std::exchange(sequence.slot, Sequence::kNoSlot));
  pool_.release(sequence.pages);
  sequence.pages.clear();
  release_states(sequence);
  sequence.published_pages = 0;
  sequence.planned_rows = 0;
  sequence.decoding = false;
}

void Scheduler::remove(Queue::iterator sequence) {
  sequences_.erase(sequence->id);
  stop_lending(*sequence);
  if (sequence->slot == Sequence::kNoSlot) {
    waiting_.erase(sequence);
  } else {
    if (roles_differ()) forget_latest_snapshot(*sequence);
    if (const int pages = sequence->published_pages; host_) {
      host_->save(prefix_of(*sequence, pages * kPageTokens),
                  std::span(sequence->pages).first(pages), planned_steps_);
    }
    vacate(*sequence);
    (sequence->arrival == Sequence::Arrival::kNone ? running_ : arriving_).erase(sequence);
  }
}

}  // namespace warploom
