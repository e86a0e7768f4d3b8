#pragma once

#include <chrono>
#include <functional>

#include "cache/caches.h"
#include "scheduler/loan.h"

namespace warploom {

// What a transfer needs of its engine, which outlives it. The members are as in Engine.
struct Lender {
  Handover handover;
  bool gives_early;
  Caches& cache;
  std::function<void(const LoanEnd&)> end_loan;
  std::function<std::chrono::steady_clock::duration()> stuck_for;
};

}  // namespace warploom
