#pragma once

#include <string>
#include <string_view>

namespace warploom {

// Turns the arguments of one call in Gemma's notation into JSON, given in parts from the first
// brace. It checks no syntax, and the JSON is the same wherever the parts end.
class GemmaArguments {
 public:
  // Takes from `text` all that it can decide on, and returns the JSON for it. Arguments that lack
  // their closing braces end before a character that can only start a marker.
  std::string read(std::string_view& text, bool may_grow);
  std::string take_unfinished();  // The bare key or value in which a reply is cut.
  bool ended() const { return ended_; }

 private:
  // Each appends to `json_`. Those that may have to wait for more return false then.
  bool read_string(std::string_view& text, bool may_grow);
  bool read_marker(std::string_view& text, bool may_grow);
  void read_character(char c);
  void end_word();

  std::string json_;
  std::string open_;  // The braces and brackets that are not closed yet.
  std::string word_;  // A bare key or value so far.
  bool at_key_ = false;
  bool in_string_ = false;
  bool in_json_string_ = false;  // Models write those too.
  bool escaped_ = false;
  bool ended_ = false;
};

}  // namespace warploom
