// The library's log lines go to the caller's callback, or nowhere.
#include <mutex>
#include <string>

#include "base/log_sink.h"
#include "warploom/warploom.h"

namespace warploom::capi {
namespace {

struct Receiver {
  warploom_log_fn callback = nullptr;
  void* user_data = nullptr;
  int32_t least_level = 0;
};

std::mutex mutex;
Receiver receiver;

int32_t to_c(LogLevel level) {
  if (level == LogLevel::kInfo) return WARPLOOM_LOG_INFO;
  return level == LogLevel::kWarning ? WARPLOOM_LOG_WARNING : WARPLOOM_LOG_ERROR;
}

void forward(LogLevel level, std::string_view line) {
  const std::scoped_lock lock(mutex);
  if (receiver.callback == nullptr || to_c(level) < receiver.least_level) return;
  receiver.callback(receiver.user_data, to_c(level), std::string(line).c_str());
}

[[gnu::constructor]] void redirect_on_load() { redirect_log(forward); }

}  // namespace
}  // namespace warploom::capi

void warploom_set_log_callback(warploom_log_fn callback, void* user_data, int32_t least_level) {
  const std::scoped_lock lock(warploom::capi::mutex);
  warploom::capi::receiver = {callback, user_data, least_level};
}
