#include "cuda/ops/run.h"

#include "cuda/ops/operations.h"

namespace warploom {

void run_op(const OpCall& call) {
  cuda::ops::Call checked(call);
#define WARPLOOM_RUN(op) \
  if (call.name == std::string_view(#op)) return cuda::ops::op(checked);
  WARPLOOM_OPS(WARPLOOM_RUN)
  throw Error("there is no operation {}", call.name);
}

}  // namespace warploom
