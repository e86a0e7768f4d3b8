#pragma once

#include <string>

#include "capi/dispatcher.h"

struct warploom_engine : warploom::capi::Dispatcher {  // NOLINT(readability-identifier-naming)
  using Dispatcher::Dispatcher;

  const std::string dtype{name_of(model().info().dtype)};
  const std::string quantization{name_of(model().info().quantization)};
  const std::string cache_dtype{name_of(model().info().cache_dtype)};
};
