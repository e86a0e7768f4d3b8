// How much text is tokenized at once. A tokenizer takes about 100 bytes of memory for each byte and
// 250 for each token, and a failed allocation there ends the process.
#pragma once

#include <cstddef>
#include <string_view>

#include "text/tokenizer.h"

namespace warploom {

inline bool starts_character(char utf8_byte) { return (utf8_byte & 0xc0) != 0x80; }

struct TextLimit {
  size_t bytes;
  size_t tokens;

  // Well above what the context holds, as a text may be truncated, or only counted.
  static TextLimit for_context(int context_tokens);

  // The longest end of `text` that is within the limit, to a few thousand tokens. Its cost is
  // bounded by the limit, and is nothing for a text of fewer bytes than `tokens`.
  std::string_view tail_of(std::string_view text, const Tokenizer& tokenizer) const;
};

}  // namespace warploom
