#include "scheduler/follower.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "scheduler/sequence.h"

namespace warploom {

void Follower::start(std::vector<Run> runs) {
  std::erase_if(runs, [](const Run& run) { return run.tokens.empty(); });
  runs_ = std::move(runs);
}

// A guess is sampled with the noise that the target will use there, so it is right as often as the
// two models' logits allow.
void Follower::plan(Step& step) const {
  step.drafts = true;
  for (const Run& run : runs_) {
    const auto first_row = static_cast<int32_t>(step.tokens.size());
    const auto rows = static_cast<int32_t>(run.tokens.size());
    step.sequences.push_back({.slot = run.slot,
                              .first_row = first_row,
                              .rows = rows,
                              .first_position = run.first_position,
                              .first_page = static_cast<int32_t>(step.pages.size()),
                              .prompt_rows = run.prompt_rows});
    step.tokens.insert(step.tokens.end(), run.tokens.begin(), run.tokens.end());
    step.pages.insert(step.pages.end(), run.pages.begin(),
                      run.pages.begin() + pages_for(run.first_position + rows));
    if (run.wanted == 0) continue;
    StepOutput& output = step.outputs.emplace_back(
        StepOutput{.row = first_row + run.last_row,
                   .slot = run.slot,
                   .position = run.first_position + run.last_row + (is_head() ? 1 : 0),
                   .given = kSampleToken,
                   .first_bias = static_cast<int32_t>(step.biases.size()),
                   .params = {.temperature = 0}});
    if (drafter_ == Drafter::kNarrowHead) continue;
    output.params = run.sampling;
    output.params.top_logprobs = kNoLogprobs;
    output.biases = static_cast<int32_t>(run.biases.size());
    step.biases.insert(step.biases.end(), run.biases.begin(), run.biases.end());
  }
}

// A head leaves its features in the order of its outputs, so all runs go on while any does. One
// that has reached the end of its page stays there.
std::vector<Follower::Run> Follower::retire(std::span<const SampleResult> results) {
  std::erase_if(runs_, [](const Run& run) { return run.wanted == 0; });
  if (results.size() != runs_.size())
    throw Error("a draft step returned other results than it had outputs");
  bool goes_on = false;
  for (size_t i = 0; Run& run : runs_) {
    const TokenId guess = results[i++].token;
    if (std::ssize(run.guesses) < run.wanted) run.guesses.push_back(guess);
    goes_on = goes_on || std::ssize(run.guesses) < run.wanted;
    run.tokens = {guess};
    run.first_position = std::min(run.first_position + run.last_row + 1,
                                  static_cast<int>(run.pages.size()) * kPageTokens - 1);
    run.last_row = run.prompt_rows = 0;
  }
  return goes_on ? std::vector<Run>{} : std::exchange(runs_, {});
}

}  // namespace warploom
