#include "scheduler/fake_device.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/math.h"

namespace warploom {
namespace {

uint64_t fold(uint64_t state, uint64_t value) { return mix_bits(mix_bits(state) + value); }

uint64_t count_of(TokenId token, bool generated) { return fold(generated ? 1 : 2, token); }

uint64_t value_of(TokenId token, bool other_form) { return fold(other_form ? 3 : 4, token); }

TokenId choose(uint64_t logits, const SamplingParams& params, std::span<const LogitBias> biases,
               uint64_t counts, const MaskWord* mask) {
  uint64_t state = fold(logits, params.seed);
  for (const LogitBias& bias : biases) state = fold(state, bias.token);
  if (params.has_penalties()) state = fold(state, counts);
  auto token = static_cast<TokenId>(state % (params.top_k > 0 ? params.top_k : kFakeVocabulary));
  while (mask != nullptr && !allows(mask, token)) token = (token + 1) % kFakeVocabulary;
  return token;
}

float logprob_of(uint64_t logits, TokenId token) {
  return -static_cast<float>(fold(logits, token) >> 40);
}

ScoredToken score(uint64_t logits, TokenId token, int top_logprobs) {
  ScoredToken scored{.token = token};
  if (top_logprobs != kNoLogprobs) scored.logprob = logprob_of(logits, token);
  for (TokenId top = 0; top < top_logprobs; ++top) {
    scored.top.push_back({top, logprob_of(logits, top)});
  }
  return scored;
}

}  // namespace

FakeDevice::FakeDevice(StepLimits limits, int pages, int prompt_context_tokens)
    : limits_(limits),
      prompt_context_tokens_(prompt_context_tokens),
      cells_(pages * kPageTokens),
      slots_(limits.slots) {}

FakeDevice::FakeDevice(const SchedulerOptions& options)
    : FakeDevice(options.limits, options.pages, options.prompt_context_tokens) {
  states_.resize(options.states, 1);
  host_cells_.resize(size_t{kPageTokens} * options.host_pages);
  host_states_.resize(options.host_states, 1);
}

void FakeDevice::check_states(const Step& step) const {
  ASSERT_EQ(step.states.size(), states_.empty() ? 0 : step.sequences.size());
  std::set<StateId> saved;
  for (size_t i = 0; const auto& [from, kept, snapshot] : step.states) {
    const StepSequence& sequence = step.sequences[i++];
    ASSERT_GE(kept.rows, std::max(sequence.prompt_rows, 1));
    ASSERT_LE(kept.rows, sequence.rows);
    ASSERT_TRUE(saved.insert(kept.state).second);
    if (prompt_context_tokens_ != 0 && sequence.prompt_rows > 0) {
      ASSERT_EQ(sequence.first_position % kPageTokens, 0);
    }
    if (snapshot.state == kNoState) continue;
    ASSERT_TRUE(saved.insert(snapshot.state).second);
    ASSERT_GT(snapshot.rows, 0);
    ASSERT_LE(snapshot.rows, kept.rows);
    ASSERT_EQ((sequence.first_position + snapshot.rows) % kPageTokens, 0);
  }
  for (const StateUse& use : step.states) {
    ASSERT_TRUE(use.from == use.kept.state || !saved.contains(use.from));
  }
}

void FakeDevice::recur(const Step& step) {
  for (size_t i = 0; const auto& [from, kept, snapshot] : step.states) {
    const StepSequence& sequence = step.sequences[i++];
    uint64_t state = from == kNoState ? 0 : states_.at(from);
    for (int rows = 1; rows <= sequence.rows; ++rows) {
      Cell& stored = cell(step, sequence, sequence.first_position + rows - 1);
      stored.second_layer = state = fold(state, stored.first_layer);
      for (const StateUse::Save save : {kept, snapshot}) {
        if (save.state != kNoState && save.rows == rows) states_.at(save.state) = state;
      }
    }
  }
}

void FakeDevice::put_state(StateId state, std::span<const TokenId> prompt, int index) {
  states_.at(state) = page_of(prompt, index).back().second_layer;
}

bool FakeDevice::has_state(StateId state, std::span<const TokenId> prompt, int index) const {
  return states_.at(state) == page_of(prompt, index).back().second_layer;
}

void FakeDevice::move(const PageMove& move) {
  const auto copy = [&](auto& here, auto& on_host) {
    move.way == PageCopy::Way::kToHost ? on_host = here : here = on_host;
  };
  for (size_t i = 0; i < move.pages.size() * kPageTokens; ++i) {
    const auto at = [&](const auto& pages) {
      return size_t{kPageTokens} * pages[i / kPageTokens] + i % kPageTokens;
    };
    copy(cells_.at(at(move.pages)), host_cells_.at(at(move.host_pages)));
  }
  for (size_t i = 0; i < move.states.size(); ++i) {
    copy(states_.at(move.states[i]), host_states_.at(move.host_states[i]));
  }
}

void FakeDevice::check(const Step& step) const {
  check_states(step);
  ASSERT_FALSE(step.sequences.empty());
  ASSERT_LE(std::ssize(step.tokens), limits_.rows);
  ASSERT_LE(std::ssize(step.outputs), limits_.outputs);
  ASSERT_LE(std::ssize(step.history), limits_.sequence_tokens);
  ASSERT_TRUE(std::ranges::is_sorted(step.outputs, {}, &StepOutput::row));
  ASSERT_FALSE(is_pipeline_ && std::ranges::count(step.tokens, kTokenFromSlot) > 0);
  ASSERT_LE(step.masks, limits_.slots);
  std::set<int> slots;
  int rows = 0;
  int prompt_context = 0;
  for (const StepSequence& sequence : step.sequences) {
    ASSERT_TRUE(slots.insert(sequence.slot).second) << "two sequences share a slot";
    ASSERT_EQ(sequence.first_row, rows);
    ASSERT_GT(sequence.rows, 0);
    ASSERT_LE(sequence.first_position + sequence.rows, limits_.sequence_tokens);
    ASSERT_GE(sequence.prompt_rows, 0);
    ASSERT_LE(sequence.prompt_rows, sequence.rows);
    rows += sequence.rows;
    if (sequence.prompt_rows == 0) continue;
    prompt_context += round_up(sequence.first_position + sequence.prompt_rows, kPageTokens);
  }
  if (prompt_context_tokens_ != 0) {
    ASSERT_LE(prompt_context, prompt_context_tokens_);
  }
  ASSERT_EQ(rows, std::ssize(step.tokens));
}

std::vector<FakeDevice::Cell> FakeDevice::page_of(std::span<const TokenId> prompt, int index) {
  std::vector<Cell> cells;
  uint64_t state = 0;
  for (const TokenId token : prompt.first(size_t{kPageTokens} * (index + 1))) {
    state = fold(state, value_of(token, false));
    cells.push_back({value_of(token, false), state});
  }
  return {cells.end() - kPageTokens, cells.end()};
}

void FakeDevice::put_page(PageId page, std::span<const TokenId> prompt, int index) {
  std::ranges::copy(page_of(prompt, index), &cells_.at(size_t{kPageTokens} * page));
}

bool FakeDevice::has_page(PageId page, std::span<const TokenId> prompt, int index) const {
  return std::ranges::equal(page_of(prompt, index),
                            std::span(cells_).subspan(size_t{kPageTokens} * page, kPageTokens), {},
                            &Cell::second_layer, &Cell::second_layer);
}

FakeDevice::Cell& FakeDevice::cell(const Step& step, const StepSequence& sequence, int position) {
  const PageId page = step.pages.at(sequence.first_page + position / kPageTokens);
  return cells_.at(page * kPageTokens + position % kPageTokens);
}

// As on a real device, a layer stores all rows before any row attends.
std::vector<uint64_t> FakeDevice::forward(const Step& step) {
  ++steps_;
  for (const StepSequence& sequence : step.sequences) {
    for (int i = 0; i < sequence.rows; ++i) {
      const TokenId token = step.tokens[sequence.first_row + i];
      Cell& stored = cell(step, sequence, sequence.first_position + i);
      EXPECT_NE(std::exchange(stored.written_in_step, steps_), steps_) << "two rows share a cell";
      stored.first_layer =
          value_of(token == kTokenFromSlot ? slots_.at(sequence.slot).token : token,
                   prompt_context_tokens_ != 0 && i >= sequence.prompt_rows);
    }
  }
  const auto attend = [&](uint64_t Cell::* layer, const auto& write) {
    for (const StepSequence& sequence : step.sequences) {
      uint64_t state = 0;
      for (int position = 0; position < sequence.first_position + sequence.rows; ++position) {
        Cell& stored = cell(step, sequence, position);
        state = fold(state, stored.*layer);
        const int i = position - sequence.first_position;
        if (i >= 0) write(stored, sequence.first_row + i, state);
      }
    }
  };
  std::vector<uint64_t> logits(step.tokens.size());
  if (states_.empty()) {
    attend(&Cell::first_layer, [](Cell& stored, int, uint64_t out) { stored.second_layer = out; });
  }
  recur(step);
  attend(&Cell::second_layer, [&](Cell&, int row, uint64_t out) { logits[row] = out; });
  return logits;
}

void FakeDevice::submit(const Step& step) {
  check(step);
  ASSERT_FALSE(deferred_) << "a step overtook one that waits for its masks";
  logits_ = forward(step);
  for (const SlotReset& reset : step.resets) {
    uint64_t& counts = slots_.at(reset.slot).counts = 0;
    for (int i = 0; i < reset.prompt_tokens + reset.generated_tokens; ++i) {
      counts += count_of(step.history.at(reset.first_token + i), i >= reset.prompt_tokens);
    }
  }
  if (step.masks == 0) return sample(step, {});
  deferred_ = step;
}

void FakeDevice::sample_masked(std::span<const MaskWord> masks) {
  ASSERT_TRUE(deferred_ && (is_pipeline_ || unread_.empty()))
      << "masks came for a step that is not the oldest";
  ASSERT_EQ(std::ssize(masks), deferred_->masks * mask_words(kFakeVocabulary));
  sample(*deferred_, masks);
  deferred_.reset();
}

void FakeDevice::sample(const Step& step, std::span<const MaskWord> masks) {
  std::vector<SampleResult>& results = unread_.emplace_back();
  std::set<int> sampled;
  for (const StepOutput& output : step.outputs) {
    const uint64_t row = fold(logits_.at(output.row), output.position);
    TokenId token = output.given;
    if (token == kSampleToken) {
      Slot& slot = slots_.at(output.slot);
      const auto biases = std::span(step.biases).subspan(output.first_bias, output.biases);
      const size_t words = mask_words(kFakeVocabulary);
      const MaskWord* mask = output.mask == kNoMask ? nullptr : &masks[output.mask * words];
      token = slot.token = choose(row, output.params, biases, slot.counts, mask);
      if (!sampled.insert(output.slot).second) {
        EXPECT_FALSE(output.params.has_penalties());
        slot.token = kFakeVocabulary;  // Which one it keeps is open.
      }
      slot.counts += count_of(token, true);
    }
    const ScoredToken scored = score(row, token, output.params.top_logprobs);
    results.push_back({.token = token, .logprob = scored.logprob});
    std::ranges::copy(scored.top, results.back().top);
  }
}

std::span<const SampleResult> FakeDevice::wait() {
  results_ = std::move(unread_.at(0));
  unread_.pop_front();
  return results_;
}

Reply fake_reply(const Request& request, int context_tokens, bool roles_differ) {
  uint64_t first_layer = 0;
  uint64_t second_layer = 0;
  uint64_t counts = 0;
  uint64_t logits = 0;
  int length = 0;
  const auto read = [&](TokenId token, bool generated) {
    first_layer = fold(first_layer, value_of(token, roles_differ && generated));
    second_layer = fold(second_layer, first_layer);
    logits = fold(second_layer, length++);
    counts += count_of(token, generated);
  };

  Reply reply{.finish = FinishReason::kLength};
  const int top_logprobs = request.sampling.top_logprobs;
  for (const TokenId token : request.prompt) {
    if (request.prompt_logprobs && length > 0) {
      reply.prompt.push_back(score(logits, token, std::max(top_logprobs, 0)));
    }
    read(token, false);
  }
  const auto matcher = request.constraint ? request.constraint->start() : nullptr;
  while (length < context_tokens && std::ssize(reply.generated) != request.max_tokens) {
    std::vector<MaskWord> mask(mask_words(kFakeVocabulary), ~MaskWord{0});
    if (matcher) matcher->narrow(mask);
    const TokenId token = choose(logits, request.sampling, request.logit_bias, counts, mask.data());
    if (matcher) matcher->accept(token);
    reply.generated.push_back(score(logits, token, top_logprobs));
    if (std::ranges::count(request.stop_tokens, token) > 0) {
      reply.finish = FinishReason::kStop;
      break;
    }
    read(token, true);
  }
  return reply;
}

}  // namespace warploom
