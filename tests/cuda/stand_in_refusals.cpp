// Every call that stand_in.cpp does not define fails.
#include "cuda/driver.h"

#define WARPLOOM_QUOTE(symbol) #symbol
#define WARPLOOM_REFUSE(call)                                       \
  [[gnu::weak]] CUresult refuse_##call() asm(WARPLOOM_QUOTE(call)); \
  CUresult refuse_##call() { return CUDA_ERROR_NOT_SUPPORTED; }
WARPLOOM_DRIVER_CALLS(WARPLOOM_REFUSE)
