#include "text/call_pattern.h"

#include <algorithm>

namespace warploom {
namespace {

using enum PatternMatch::Outcome;

constexpr std::string_view kNotInName = " \t\r\n\"\\<>[]{}`";
constexpr std::string_view kNotInKey = "\r\n<>";
constexpr std::string_view kSpaceMayPrecede = "{}[]:,\"$";

bool is_in(std::string_view set, char c) { return set.find(c) != std::string_view::npos; }

PatternMatch match_unlimited(std::string_view pattern, std::string_view text) {
  PatternMatch match;
  size_t at = 0;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const char expected = pattern[i];
    if (is_in(kWhiteSpace, expected)) continue;
    if (expected == '$' && pattern[i + 1] == 'x') break;
    if (is_in(kSpaceMayPrecede, expected) || (i > 0 && is_in(kWhiteSpace, pattern[i - 1]))) {
      at = text.find_first_not_of(kWhiteSpace, at);
    }
    if (at >= text.size()) return {kPartial};
    if (expected != '$') {
      if (text[at++] != expected) return {kNo};
      continue;
    }
    const char field = pattern[++i];
    const std::string_view rest = text.substr(at);
    if (field == 'j' || field == 'g' || field == 'a') {
      if (rest.front() != '{') return {kNo};
      if (field != 'a') break;
      JsonEndFinder finder;
      match.arguments = rest.substr(0, finder.scan(rest));
      if (!finder.ended()) return {kPartial};
      at += match.arguments.size();
    } else {
      const std::string_view word =
          rest.substr(0, rest.find_first_of(field == 'k' ? kNotInKey : kNotInName));
      if (word.empty() || word.size() > kMaxToolNameBytes) return {kNo};
      if (word.size() == rest.size()) return {kPartial};
      if (field != 'i') match.name = word;
      at += word.size();
    }
  }
  match.outcome = kYes;
  match.length = at;
  return match;
}

}  // namespace

bool is_tool_name(std::string_view name) {
  return !name.empty() && name.size() <= kMaxToolNameBytes &&
         name.find_first_of(kNotInName) == std::string_view::npos;
}

PatternMatch match_start(std::string_view pattern, std::string_view text) {
  const PatternMatch match = match_unlimited(pattern, text.substr(0, kMaxPatternBytes));
  return match.outcome == kPartial && text.size() >= kMaxPatternBytes ? PatternMatch{kNo} : match;
}

std::string fill_pattern(std::string_view pattern, std::string_view name,
                         std::string_view arguments) {
  std::string text;
  for (size_t i = 0; i < pattern.size(); ++i) {
    if (pattern[i] == '$') {
      const char field = pattern[++i];
      text += field == 'n' || field == 'k' ? name : arguments;
    } else {
      text += pattern[i];
    }
  }
  return text;
}

size_t bytes_before(std::string_view marker, std::string_view text, bool may_grow) {
  if (const size_t at = text.find(marker); at != std::string_view::npos) return at;
  for (size_t part = std::min(text.size(), marker.size()); may_grow && part > 0; --part) {
    if (text.ends_with(marker.substr(0, part))) return text.size() - part;
  }
  return text.size();
}

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kWhiteSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kWhiteSpace) + 1);
}

size_t JsonEndFinder::scan(std::string_view part) {
  for (size_t i = 0; i < part.size(); ++i) {
    const char c = part[i];
    if (in_string_) {
      in_string_ = escaped_ || c != '"';
      escaped_ = !escaped_ && c == '\\';
    } else if (c == '"') {
      in_string_ = true;
    } else if (c == '{') {
      ++depth_;
    } else if ((c == '}' && --depth_ == 0) || c == '<' || c == '`') {
      ended_ = true;
      return c == '}' ? i + 1 : i;
    }
  }
  return part.size();
}

}  // namespace warploom
