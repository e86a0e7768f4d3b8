// The engine's kernels on a caller's tensors and stream. bindings/python/warploom/ops.py says what
// each operation takes. None waits for the GPU or allocates by itself, so all can be captured.
#pragma once

#include "cuda/ops/abi.h"

namespace warploom {

// Throws InputError for a bad argument, before anything is launched.
void run_op(const OpCall& call);

}  // namespace warploom
