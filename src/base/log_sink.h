#pragma once

#include <string_view>

#include "base/log.h"

namespace warploom {

using LogSink = void (*)(LogLevel level, std::string_view line);

// From now on `sink` gets the lines of every level, on any thread, and stderr gets none.
void redirect_log(LogSink sink);

}  // namespace warploom
