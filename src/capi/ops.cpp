#include "capi/boundary.h"
#include "cuda/ops/run.h"

warploom_error* warploom_private_op(const warploom::OpCall* call) {
  return warploom::capi::guard([&] { warploom::run_op(*call); });
}
