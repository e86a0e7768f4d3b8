#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "base/os.h"
#include "cpu/kernels.h"

namespace warploom::cpu {

// backend/sampling.h on the host, with what each slot remembers. It never sorts the vocabulary.
class Sampler {
 public:
  Sampler(const BackendOptions& options, const Kernels& kernels);

  void reset_slots(const Step& step);
  TokenId last_token(int slot) const { return last_tokens_[slot]; }

  // Overwrites `logits`. Calls for the outputs of one step may run at once, each on its own thread.
  // `mask` may be null.
  SampleResult sample(const Step& step, const StepOutput& output, float* logits,
                      const MaskWord* mask, int thread);

  size_t bytes() const { return counts_.size(); }

 private:
  struct Candidate {
    float logit;
    TokenId token;
  };

  // One thread's. Each grows on first use.
  struct Scratch {
    std::vector<float> adjusted;
    std::vector<float> weights;
    std::vector<Candidate> candidates;
  };

  std::span<TokenCount> counts(int slot) const;
  std::span<Candidate> largest_logits(const float* logits, int count, Scratch& scratch) const;
  float nucleus_floor(const float* logits, double total, float top_p, Scratch& scratch) const;
  TokenId choose_adjusted(const Step& step, const StepOutput& output, const float* logits,
                          const MaskWord* mask, Scratch& scratch) const;
  TokenId choose(const StepOutput& output, const float* logits, float largest,
                 Scratch& scratch) const;

  Kernels kernels_;
  int vocabulary_;
  std::vector<TokenId> last_tokens_;
  HostMemory counts_;  // [slots, vocabulary]. Only slots with penalties touch theirs.
  std::vector<Scratch> scratch_;
};

}  // namespace warploom::cpu
