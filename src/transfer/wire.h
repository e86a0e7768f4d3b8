// What a giver and a taker of pages tell each other. The taker connects.
//
// Pages are asked for by their prompt, so a request needs to carry no ticket, and a taker can never
// be given the pages of other tokens. Messages may overtake each other.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "backend/sampling.h"

namespace warploom {

inline constexpr size_t kPieceBytes = size_t{4}
                                      << 20;  // Unless one layer of a page or state is larger.

// A message is this, and a body.
struct WireHeader {
  enum class Kind : int32_t {
    kHello,  // From the giver, first. The body has its name and its fingerprint.
    kClaim,  // For these pages, or none, of an offer. The body has the Prompt's salt and tokens.
    kPiece,  // The body is one layer of these pages, as in WholeCache.
    kShort,  // The claim's pages from `end_page` on will not come.
    kState,  // The body is one recurrent layer of the state at the claim's end.
  };

  Kind kind = Kind::kHello;
  int32_t layer = 0;
  int32_t first_page = 0;  // Of the prompt.
  int32_t end_page = 0;
  uint64_t claim = 0;  // The taker's number for it.
};

struct Prompt {
  std::string salt;
  std::vector<TokenId> tokens;

  bool operator==(const Prompt&) const = default;
};

}  // namespace warploom
