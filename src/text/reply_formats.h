// How each family of models writes reasoning and tool calls. Parser, grammars, prompts and the
// detection of a checkpoint's format all read these tables.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace warploom {

struct ReasoningFormat {
  std::string_view open;
  std::string_view close;

  // The part of `open` that may be a special token, as all of `close` may.
  std::string_view open_marker() const { return open.substr(0, open.find_first_of(">]") + 1); }
};

// The strings are patterns (call_pattern.h). Calls are written as
//   first_head ARGUMENTS tail (next_head ARGUMENTS tail)* close.
// The first pattern of a list is the proper one, and the others are what models also write.
struct ToolFormat {
  std::string_view name;
  std::vector<std::string> first_heads;
  std::vector<std::string> next_heads;
  std::vector<std::string> tails;
  std::vector<std::string> closes{""};
  std::vector<std::string_view> markers;  // Parts of the patterns that may be special tokens.
  bool short_ids = false;                 // Templates insist on ids of kShortIdLength.
  std::string_view end_token;             // Ends a reply with calls, in place of the usual one.

  bool has_xml_arguments() const { return first_heads.front().ends_with("$x"); }
  bool has_gemma_arguments() const { return first_heads.front().ends_with("$g"); }
};

inline constexpr size_t kShortIdLength = 9;
inline constexpr std::string_view kIdCharacters =
    "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

// Around each value of $x, which is bare for a string and JSON otherwise. So is a line break.
inline constexpr std::string_view kParameterOpen = "<parameter=$k>";
inline constexpr std::string_view kParameterClose = "</parameter>";

// $g is JSON with bare keys, and with this on both sides of a string, in which nothing is escaped.
inline constexpr std::string_view kGemmaQuote = "<|\"|>";

// A head without a marker: only the name of an offered tool tells it from an answer in JSON.
inline bool is_bare(std::string_view head) {
  return head.starts_with('{') || head.starts_with("[{") || head.starts_with("functools");
}

std::span<const ReasoningFormat> reasoning_formats();
std::span<const ToolFormat> tool_formats();  // The first is for models that have none of their own.
const ToolFormat& phi_calls();               // One of them, which its template never writes.

}  // namespace warploom
