// How a prompt's pages get from one engine to another. Each lends them to a thread that copies.
//
// Only the full pages before a prompt's last token are handed over, as that token's row has to be
// computed for its logits. With recurrent layers they are of use only with the state at their end.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "backend/step.h"

namespace warploom {

using RequestId = uint64_t;

// What an engine does for a request with a Borrower.
enum class Handover : uint8_t {
  kNone,
  kGives,  // It lends pages to be read, as soon as their rows are planned.
  kTakes,  // It lends those that it has not cached to be written, all at once, and waits.
};

// News of what one request lends. The first comes when it is queued, and has no pages. The last
// comes no later than its final event, unless the loan has ended. Whatever becomes of the request,
// the pages stay lent until the borrower ends the loan.
struct Loan {
  int replica = 0;
  RequestId id = 0;
  int first_page = 0;  // In the prompt.
  std::vector<PageId> pages;
  int64_t steps = 0;  // A layer may be copied once so many of the replica's steps have passed it.
  bool is_last = false;
  StateId state = kNoState;  // At the end of the prompt's last full page, so only in the last news.

  int end_page() const { return first_page + static_cast<int>(pages.size()); }
};

// Called on the engine's thread, so it only hands the news on.
using Borrower = std::function<void(Loan)>;

struct LoanEnd {
  int replica = 0;
  RequestId id = 0;
  // From the first that was lent. The request computes the others. With a state: all, or none.
  int written_pages = 0;
};

}  // namespace warploom
