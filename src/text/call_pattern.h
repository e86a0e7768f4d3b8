// The small language in which reply_formats.cpp describes how models write tool calls.
//
// A pattern is the text as the model was trained to write it. When a reply is read, white space is
// optional, and free before JSON's punctuation. These stand for what varies:
//   $n  the tool's name                 $k  a parameter's name
//   $i  an id, which is skipped         $a  the arguments, as a whole JSON object
//   $j  last: JSON arguments start here $x  last: <parameter=...> elements start here
//   $g  last: arguments in Gemma's notation start here
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace warploom {

inline constexpr std::string_view kWhiteSpace = " \t\r\n";
inline constexpr size_t kMaxToolNameBytes = 256;
inline constexpr size_t kMaxPatternBytes = 16384;  // A longer text matches nothing.

bool is_tool_name(std::string_view name);  // Whether $n matches all of it.

// More text can only change kPartial, which is why a parse does not depend on where chunks end.
struct PatternMatch {
  enum class Outcome { kNo, kPartial, kYes };

  Outcome outcome = Outcome::kNo;
  size_t length = 0;
  std::string_view name;       // $n or $k.
  std::string_view arguments;  // $a.
};

PatternMatch match_start(std::string_view pattern, std::string_view text);

// The text of a pattern, with `name` for $n or $k, and `arguments` for $j, $g or $x.
std::string fill_pattern(std::string_view pattern, std::string_view name,
                         std::string_view arguments);

// How much of `text` comes before `marker`, or before an end that may grow into it.
size_t bytes_before(std::string_view marker, std::string_view text, bool may_grow);

std::string_view trimmed(std::string_view text);

// Finds where a JSON object ends, given in parts from its first brace. It checks no syntax.
class JsonEndFinder {
 public:
  // How many bytes of `part` belong to the object. One that lacks its closing braces ends before a
  // character that can only start a marker.
  size_t scan(std::string_view part);
  bool ended() const { return ended_; }

 private:
  size_t depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
  bool ended_ = false;
};

}  // namespace warploom
