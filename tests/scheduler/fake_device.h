// A device whose model is two layers of hashing. A row's "logits" hash what its page table really
// holds, so a page that was reused, published or shared wrongly changes the tokens.
// With `prompt_context_tokens` (see Backend), a token's value also depends on its role.
// With states, the first layer is recurrent. It gives the same hashes, but only from the right
// ones.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "backend/step.h"
#include "scheduler/reply.h"
#include "scheduler/scheduler.h"

namespace warploom {

inline constexpr int kFakeVocabulary = 200;

// Fails the test for a step that breaks the limits or the rules of step.h.
class FakeDevice {
 public:
  FakeDevice(StepLimits limits, int pages, int prompt_context_tokens = 0);
  explicit FakeDevice(const SchedulerOptions& options);

  // Its first stage cannot see the slots, and its last takes a step's masks at once.
  void act_as_pipeline() { is_pipeline_ = true; }

  void submit(const Step& step);
  void sample_masked(std::span<const MaskWord> masks);
  std::span<const SampleResult> wait();

  // For page `index` of a prompt, as another device would compute it.
  void put_page(PageId page, std::span<const TokenId> prompt, int index);
  bool has_page(PageId page, std::span<const TokenId> prompt, int index) const;
  // Likewise, for the state at its end.
  void put_state(StateId state, std::span<const TokenId> prompt, int index);
  bool has_state(StateId state, std::span<const TokenId> prompt, int index) const;
  void move(const PageMove& move);

 private:
  struct Cell {
    uint64_t first_layer = 0;
    uint64_t second_layer = 0;
    int written_in_step = 0;
  };
  struct Slot {
    TokenId token = 0;
    uint64_t counts = 0;  // A sum over tokens, so that order does not matter.
  };

  static std::vector<Cell> page_of(std::span<const TokenId> prompt, int index);
  void check(const Step& step) const;
  void check_states(const Step& step) const;
  void recur(const Step& step);
  Cell& cell(const Step& step, const StepSequence& sequence, int position);
  std::vector<uint64_t> forward(const Step& step);
  void sample(const Step& step, std::span<const MaskWord> masks);

  StepLimits limits_;
  int prompt_context_tokens_;
  std::vector<Cell> cells_;
  std::vector<Slot> slots_;
  std::vector<uint64_t> states_;
  std::vector<Cell> host_cells_;
  std::vector<uint64_t> host_states_;
  bool is_pipeline_ = false;
  int steps_ = 0;
  std::vector<uint64_t> logits_;
  std::optional<Step> deferred_;  // Until it has its masks.
  std::deque<std::vector<SampleResult>> unread_;
  std::vector<SampleResult> results_;
};

// What the same model answers, worked out without a scheduler, pages or slots. Of all that
// masks, it knows only a constraint that never ends.
Reply fake_reply(const Request& request, int context_tokens, bool roles_differ = false);

}  // namespace warploom
