#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace warploom {

inline constexpr size_t kExcerptBytes = 240;

// The start of a file's or a server's text, made fit for a message: one line of printable ASCII.
inline std::string excerpt(std::string_view text) {
  std::string shown(text.substr(0, kExcerptBytes));
  for (char& c : shown) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < ' ') c = ' ';
    if (byte > '~') c = '?';
  }
  return text.size() > kExcerptBytes ? shown + "..." : shown;
}

}  // namespace warploom
