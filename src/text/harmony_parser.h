#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/call_pattern.h"
#include "text/harmony.h"
#include "text/reply_parser.h"
#include "text/reply_syntax.h"

namespace warploom {

// What ReplyParser is to the other formats. Only markers, and headers that say no more than a role
// and a channel or that start a call, are left out. An empty line parts two bodies of one kind.
class HarmonyParser {
 public:
  explicit HarmonyParser(ReplySyntax syntax);  // With `harmony`.

  std::vector<ReplyPart> add(std::string_view chunk);
  std::vector<ReplyPart> add(HarmonyMarker marker);
  std::vector<ReplyPart> finish();

  bool in_header() const { return phase_ == Phase::kHeader; }
  bool in_reasoning() const {
    return phase_ == Phase::kBody && kind_ == ReplyPart::Kind::kReasoning;
  }
  bool ended() const { return phase_ == Phase::kEnded; }
  bool called_tools() const { return calls_ > 0 && phase_ != Phase::kArguments; }

 private:
  enum class Phase {
    kUnmarked,  // Text, unless a marker or a recipient begins a header.
    kHeader,
    kBeforeArguments,
    kArguments,
    kBody,
    kEnded,
  };

  void read(std::string_view text);
  void end_header();
  void begin_call();
  void begin_body(ReplyPart::Kind kind);
  void spill_header(ReplyPart::Kind kind);
  void end_message();
  void write_body(std::string_view text);

  ReplySyntax syntax_;
  Phase phase_ = Phase::kUnmarked;
  std::string header_;  // With spaces for its markers. Kept until it is known to need no keeping.
  std::string tool_;    // kBeforeArguments.
  ReplyPart::Kind kind_ = ReplyPart::Kind::kText;  // Of the body.
  bool body_begun_ = false;
  bool has_reasoning_ = false;
  bool has_text_ = false;
  int calls_ = 0;
  JsonEndFinder json_;
  std::vector<ReplyPart> parts_;
};

}  // namespace warploom
