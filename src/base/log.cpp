#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <atomic>
#include <memory>

#include "base/log_sink.h"

namespace warploom {
namespace {

std::atomic<LogSink> redirection = nullptr;

spdlog::level::level_enum to_spdlog(LogLevel level) {
  if (level == LogLevel::kInfo) return spdlog::level::info;
  return level == LogLevel::kWarning ? spdlog::level::warn : spdlog::level::err;
}

// Not in spdlog's registry, which a program that embeds us may be using.
spdlog::logger& logger() {
  static spdlog::logger instance = [] {
    spdlog::logger made("warploom", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made.set_pattern("%H:%M:%S.%e %l: %v");
    made.set_level(spdlog::level::warn);
    return made;
  }();
  return instance;
}

}  // namespace

void set_log_level(LogLevel level) { logger().set_level(to_spdlog(level)); }

void redirect_log(LogSink sink) { redirection = sink; }

void write_log(LogLevel level, std::string_view line) {
  if (const LogSink sink = redirection) {
    sink(level, line);
  } else {
    logger().log(to_spdlog(level), line);
  }
}

}  // namespace warploom
