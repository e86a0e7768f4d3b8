#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace warploom {

// `prefix`, then `length` of `characters`, which earlier ids do not help to guess.
std::string random_id(std::string_view prefix, size_t length = 24,
                      std::string_view characters = "0123456789abcdef");

}  // namespace warploom
