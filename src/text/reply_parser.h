#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "text/call_pattern.h"
#include "text/gemma_arguments.h"
#include "text/reply_syntax.h"

namespace warploom {

struct ReplyPart {
  // kCall starts a call, and its text is the tool's name. Its kArguments follow at once.
  enum class Kind { kReasoning, kText, kCall, kArguments };

  Kind kind = Kind::kText;
  std::string text;

  bool operator==(const ReplyPart&) const = default;
};

// Joins `text` to the last part if that is of its kind. Adds no empty part.
void add_part(std::vector<ReplyPart>& parts, ReplyPart::Kind kind, std::string_view text);

// Splits a reply's text into reasoning, text and tool calls as it arrives. Joined, the parts are
// the same wherever the chunks end. Only a format's own markers and the white space beside them are
// left out: what starts like a call but has no name or no arguments is text, and so is whatever
// follows a call.
class ReplyParser {
 public:
  explicit ReplyParser(ReplySyntax syntax);

  // The parts that `chunk`, of whole characters, makes certain.
  std::vector<ReplyPart> add(std::string_view chunk);
  std::vector<ReplyPart> finish();  // What is still held back.

  bool in_reasoning() const { return phase_ == Phase::kReasoning; }
  bool ended() const { return phase_ == Phase::kEnded; }  // At a second call that is not allowed.
  bool called_tools() const;  // There are calls, and the arguments of the last have ended.

 private:
  enum class Phase { kStart, kReasoning, kText, kJson, kGemma, kXml, kXmlValue, kTail, kEnded };

  // Each reads from `rest_`, and returns false when it has to wait for more.
  bool step();
  bool read_start();
  bool read_reasoning();
  bool read_text();
  bool read_json();
  bool read_gemma();
  bool read_xml();
  bool read_xml_value();
  bool read_tail();

  PatternMatch match(std::string_view pattern) const;
  PatternMatch match_first(const std::vector<std::string>& patterns) const;
  PatternMatch::Outcome read_head(const std::vector<std::string>& heads, bool may_be_bare);
  void begin_call(std::string_view head, const PatternMatch& found);
  std::string_view take(size_t bytes);
  void take_space();
  void drop_space();
  void write_prose(ReplyPart::Kind kind, std::string_view text);
  void write(ReplyPart::Kind kind, std::string_view text) { add_part(parts_, kind, text); }

  ReplySyntax syntax_;
  Phase phase_ = Phase::kText;
  bool finishing_ = false;
  std::string held_;       // Undecided text, between two calls of add().
  std::string_view rest_;  // Of `held_`, during one.
  std::vector<ReplyPart> parts_;

  std::string space_;          // Ends the prose so far, and is dropped if a marker comes next.
  bool after_marker_ = false;  // Only white space has come since.
  bool has_prose_ = false;     // Of the current kind: reasoning or text.
  bool after_call_ = false;    // So the next call, or the end of the calls, may come.
  int calls_ = 0;

  JsonEndFinder json_;
  GemmaArguments gemma_;
  const ParameterTypes* parameters_ = nullptr;  // Null for a tool that was not offered.
  int parameters_read_ = 0;
  std::set<std::string> value_types_;
  bool value_begun_ = false;
  std::string value_;  // Unless it can only be a string, which streams.
};

}  // namespace warploom
