#include "text/text_limit.h"

#include <algorithm>

namespace warploom {
namespace {

constexpr size_t kSpareTokens = size_t{1} << 17;
constexpr size_t kSliceBytes = size_t{1} << 13;

size_t next_character(std::string_view text, size_t at) {
  while (at > 0 && at < text.size() && !starts_character(text[at])) ++at;
  return at;
}

}  // namespace

TextLimit TextLimit::for_context(int context_tokens) {
  const auto context = static_cast<size_t>(context_tokens);
  return {std::clamp(size_t{1} << 20, 16 * context, 64 * context), context + kSpareTokens};
}

std::string_view TextLimit::tail_of(std::string_view text, const Tokenizer& tokenizer) const {
  text.remove_prefix(next_character(text, text.size() - std::min(text.size(), bytes)));
  // What is not counted yet has at most a token for each byte.
  for (size_t end = text.size(), counted = 0; counted + end > tokens;) {
    size_t begin = next_character(text, end - std::min(end, kSliceBytes));
    if (begin >= end) begin = end - 1;  // It is not UTF-8, and `encode` says so.
    counted += tokenizer.encode(text.substr(begin, end - begin), SpecialTokens::kWithout).size();
    if (counted > tokens) return text.substr(end);
    end = begin;
  }
  return text;
}

}  // namespace warploom
