#pragma once

#include <fmt/format.h>

#include <string_view>
#include <utility>

namespace warploom {

enum class LogLevel { kInfo, kWarning, kError };

// Lines go to stderr. Those below `level` are dropped; the default is kWarning.
void set_log_level(LogLevel level);
void write_log(LogLevel level, std::string_view line);

template <typename... Args>
void log(LogLevel level, fmt::format_string<Args...> format, Args&&... args) {
  write_log(level, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace warploom
