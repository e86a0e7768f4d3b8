#include "text/harmony_parser.h"

#include <algorithm>
#include <array>
#include <utility>

namespace warploom {
namespace {

using Kind = ReplyPart::Kind;

constexpr size_t kMaxHeaderBytes = 2 * kMaxToolNameBytes;  // A longer one is text.

std::string_view without_leading_space(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kWhiteSpace), text.size()));
}

std::string_view first_word(std::string_view text) {
  return text.substr(0, text.find_first_of(kWhiteSpace));
}

// The first word that starts so.
std::string_view find_word(std::string_view header, std::string_view start) {
  while (!(header = without_leading_space(header)).empty()) {
    const std::string_view word = first_word(header);
    if (word.starts_with(start)) return word;
    header.remove_prefix(word.size());
  }
  return {};
}

// What follows the role, the channel and the type. The last word may be cut.
std::string_view beyond_framing(std::string_view header) {
  constexpr std::array<std::string_view, 5> kFraming{kHarmonyRole, kAnalysisChannel,
                                                     kCommentaryChannel, kFinalChannel, "json"};
  while (!(header = without_leading_space(header)).empty()) {
    const std::string_view word = first_word(header);
    const auto is_it = [&](std::string_view known) {
      return known == word || known.starts_with(header);
    };
    if (std::ranges::none_of(kFraming, is_it)) break;
    header.remove_prefix(word.size());
  }
  return header;
}

}  // namespace

HarmonyParser::HarmonyParser(ReplySyntax syntax) : syntax_(std::move(syntax)) {
  const HarmonyPlace start = syntax_.harmony.value().start;
  if (start == HarmonyPlace::kInReasoning) begin_body(Kind::kReasoning);
  if (start == HarmonyPlace::kInText) begin_body(Kind::kText);
}

std::vector<ReplyPart> HarmonyParser::add(std::string_view chunk) {
  read(chunk);
  return std::exchange(parts_, {});
}

std::vector<ReplyPart> HarmonyParser::add(HarmonyMarker marker) {
  using enum HarmonyMarker;
  const bool heading = phase_ == Phase::kUnmarked || phase_ == Phase::kHeader;
  if (marker == kMessage) {
    if (heading) end_header();
  } else if (heading && (marker == kChannel || marker == kConstrain)) {
    if (!header_.ends_with(' ')) header_ += ' ';
    phase_ = Phase::kHeader;
  } else if (marker != kConstrain) {
    // Models sometimes leave out the end of one message, or the start of the next.
    end_message();
    if (!ended())
      phase_ = marker == kStart || marker == kChannel ? Phase::kHeader : Phase::kUnmarked;
  }
  return std::exchange(parts_, {});
}

std::vector<ReplyPart> HarmonyParser::finish() {
  spill_header(Kind::kText);
  return std::exchange(parts_, {});
}

void HarmonyParser::read(std::string_view text) {
  switch (phase_) {
    case Phase::kUnmarked:
    case Phase::kHeader: {
      header_ += text;
      const std::string_view start = without_leading_space(header_).substr(0, kRecipientKey.size());
      if (start == kRecipientKey) phase_ = Phase::kHeader;
      const bool is_header = in_header() || kRecipientKey.starts_with(start);
      if (!is_header || header_.size() > kMaxHeaderBytes) spill_header(Kind::kText);
      break;
    }
    case Phase::kBeforeArguments:
      text = without_leading_space(text);
      if (text.empty()) break;
      if (text.front() == '{') {
        begin_call();
      } else {
        header_ += '\n';
        spill_header(kind_);
      }
      read(text);
      break;
    case Phase::kArguments: {
      const size_t bytes = json_.scan(text);
      add_part(parts_, Kind::kArguments, text.substr(0, bytes));
      if (!json_.ended()) break;
      phase_ = Phase::kUnmarked;
      read(text.substr(bytes));
      break;
    }
    case Phase::kBody:
      write_body(text);
      break;
    case Phase::kEnded:
      break;
  }
}

// A message for anyone but a function, such as the built-in `python`, keeps its recipient as text.
void HarmonyParser::end_header() {
  kind_ = find_word(header_, kAnalysisChannel).empty() ? Kind::kText : Kind::kReasoning;
  std::string_view name = find_word(header_, kRecipientKey);
  if (name.empty()) {
    header_.clear();
    return begin_body(kind_);
  }
  name.remove_prefix(kRecipientKey.size());
  const bool is_function = name.starts_with(kFunctionsPrefix);
  if (is_function) name.remove_prefix(kFunctionsPrefix.size());
  if (syntax_.calls != nullptr && is_tool_name(name) &&
      (is_function || syntax_.tools->contains(name))) {
    tool_ = name;
    phase_ = Phase::kBeforeArguments;
  } else {
    header_ += '\n';
    spill_header(kind_);
  }
}

void HarmonyParser::begin_call() {
  header_.clear();
  if (calls_ > 0 && !syntax_.parallel_calls) {
    phase_ = Phase::kEnded;
    return;
  }
  ++calls_;
  add_part(parts_, Kind::kCall, tool_);
  json_ = {};
  phase_ = Phase::kArguments;
}

void HarmonyParser::begin_body(Kind kind) {
  phase_ = Phase::kBody;
  kind_ = kind;
  body_begun_ = false;
}

// Makes what was held back as a header the start of a body.
void HarmonyParser::spill_header(Kind kind) {
  if (header_.empty()) return;
  const std::string header = std::exchange(header_, {});
  const bool is_prose = phase_ == Phase::kUnmarked;
  begin_body(kind);
  if (without_leading_space(header).empty()) return;
  write_body(is_prose ? header : beyond_framing(header));
}

void HarmonyParser::end_message() {
  if (phase_ == Phase::kBeforeArguments) read("{}");
  spill_header(Kind::kText);
}

void HarmonyParser::write_body(std::string_view text) {
  if (text.empty()) return;
  bool& has_some = kind_ == Kind::kReasoning ? has_reasoning_ : has_text_;
  if (!std::exchange(body_begun_, true) && has_some) add_part(parts_, kind_, "\n\n");
  has_some = true;
  add_part(parts_, kind_, text);
}

}  // namespace warploom
