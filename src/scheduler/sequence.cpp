#include "scheduler/sequence.h"

#include <utility>

#include "base/error.h"

namespace warploom {

Sequence::Sequence(RequestId request_id, Request request, int context_tokens,
                   std::span<const TokenId> end_tokens, int vocabulary)
    : id(request_id),
      tokens(std::move(request.prompt)),
      prompt_tokens(known_tokens()),
      max_tokens(
          std::min(request.max_tokens.value_or(context_tokens), context_tokens - prompt_tokens)),
      sampling(request.sampling),
      logit_bias(std::move(request.logit_bias)),
      stop_tokens(stop_tokens_of(request, end_tokens)),
      cache_salt(std::move(request.cache_salt)),
      adapter(request.adapter_id),
      priority(request.priority),
      filter(request, end_tokens, vocabulary),
      borrower(std::move(request.borrower)),
      score_end(request.prompt_logprobs ? prompt_tokens - 1 : 0) {
  if (prompt_tokens == 0 || max_tokens < (request.max_tokens == 0 ? 0 : 1)) {
    throw Error("a prompt of {} tokens cannot be scheduled in a context of {}", prompt_tokens,
                context_tokens);
  }
  has_fixed_length = request.max_tokens && request.ignore_eos && stop_tokens.empty();
}

}  // namespace warploom
