#include "base/random_id.h"

#include <cstdint>
#include <mutex>
#include <random>

namespace warploom {

std::string random_id(std::string_view prefix, size_t length, std::string_view characters) {
  // Opening the device and drawing from it both take microseconds, so a draw gives several.
  constexpr size_t kCharactersPerDraw = 4;
  // Not one for each thread: MinGW frees a thread's variables before it runs their destructors.
  static std::random_device entropy;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  std::string id(prefix);
  uint32_t bits = 0;
  for (size_t i = 0; i < length; ++i) {
    if (i % kCharactersPerDraw == 0) bits = entropy();
    id += characters[bits % characters.size()];
    bits /= characters.size();
  }
  return id;
}

}  // namespace warploom
