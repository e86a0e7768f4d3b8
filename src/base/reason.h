#pragma once

#include <exception>
#include <new>

namespace warploom {

inline bool is_out_of_memory(const std::exception& error) {
  return dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
}

// What to tell a user. It lasts as long as `error`.
inline const char* reason_of(const std::exception& error) {
  return is_out_of_memory(error) ? "the host is out of memory" : error.what();
}

}  // namespace warploom
