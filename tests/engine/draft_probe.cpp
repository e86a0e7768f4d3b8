// draft_probe DEVICE DTYPE MODEL KIND DRAFTER PROMPT...: runs the prompts together, and prints what
// the drafter expected, for test_draft_models.py. Prompts are token ids with commas between them.
//
// A line of JSON has the tokens of one sequence when its drafts began, the drafts before this one,
// and the drafter's likeliest tokens in its own vocabulary. Replies keep to the tokens 0 and 1.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <sstream>

#include "engine/factory.h"
#include "engine/option_names.h"

namespace warploom {
namespace {

struct Probed {
  std::vector<TokenId> tokens;
  std::vector<TokenId> drafts;
};

void probe(std::span<char*> arguments) {
  EngineOptions options{.folder = arguments[3],
                        .device = device_names().values.at(arguments[1]),
                        .dtype = dtype_names().values.at(arguments[2]),
                        .max_num_seqs = 4,
                        .max_num_batched_tokens = 48,
                        .kv_cache_tokens = 1024,
                        .speculate = speculation_names().values.at(arguments[4]),
                        .speculative_model = arguments[5],
                        .num_speculative_tokens = 3};
  LoadedModel model = load_model(options);
  model.scheduling.draft_rows = 16;
  Scheduler scheduler(model.scheduling);
  std::vector<Probed> sequences;
  for (const char* text : arguments.subspan(6)) {
    Request request;
    std::istringstream ids(text);
    for (std::string id; std::getline(ids, id, ',');) request.prompt.push_back(std::stoi(id));
    request.max_tokens = 30;  // A head that is never right would then draft with rows missing.
    request.ignore_eos = true;
    request.allowed_tokens = {0, 1};
    request.sampling.temperature = 100;
    sequences.push_back({request.prompt});
    scheduler.add(sequences.size() - 1, std::move(request));
  }

  std::map<int, RequestId> in_slot;
  while (Step* step = scheduler.plan()) {
    for (size_t i = step->sequences.size() - scheduler.started().size();
         const RequestId id : scheduler.started()) {
      in_slot[step->sequences[i++].slot] = id;
    }
    for (StepOutput& output : step->outputs) output.params.top_logprobs = kMaxTopLogprobs;
    model.worker.submit(0, *step);
    std::vector<MaskWord> masks(static_cast<size_t>(step->masks) *
                                mask_words(model.info.model.vocabulary));
    for (int i = 0; i < step->masks; ++i) scheduler.fill_mask(i, masks);
    if (step->masks > 0) model.worker.sample_masked(0, masks);
    const std::span<const SampleResult> results = model.worker.wait().samples;
    for (size_t i = 0; i < results.size(); ++i) {
      Probed& own = sequences[in_slot.at(step->outputs[i].slot)];
      // At the end of a page, a sequence only keeps the others company.
      const bool counts = own.tokens.size() % kPageTokens + own.drafts.size() < kPageTokens;
      if (!step->drafts) own.drafts.clear();
      if (!step->drafts || !counts) continue;
      std::vector<std::string> top;
      for (const auto& [token, logprob] : results[i].top)
        top.push_back(fmt::format("[{}, {}]", token, logprob));
      fmt::print("{{\"tokens\": [{}], \"drafts\": [{}], \"top\": [{}]}}\n",
                 fmt::join(own.tokens, ","), fmt::join(own.drafts, ","), fmt::join(top, ","));
      own.drafts.push_back(results[i].token);
    }
    for (const auto& [id, event] : scheduler.retire(results)) {
      for (const ScoredToken& scored : event.generated)
        sequences[id].tokens.push_back(scored.token);
    }
  }
}

}  // namespace
}  // namespace warploom

int main(int count, char** arguments) try {
  warploom::probe({arguments, static_cast<size_t>(count)});
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
