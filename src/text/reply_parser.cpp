#include "text/reply_parser.h"

#include <algorithm>
#include <utility>

#include "text/json_text.h"
#include "text/reply_formats.h"

namespace warploom {
namespace {

using enum PatternMatch::Outcome;
using Kind = ReplyPart::Kind;

bool is_only_string(const std::set<std::string>& types) {
  return types.size() == 1 && types.contains("string");
}

}  // namespace

void add_part(std::vector<ReplyPart>& parts, Kind kind, std::string_view text) {
  if (text.empty()) return;
  if (parts.empty() || parts.back().kind != kind) parts.push_back({kind});
  parts.back().text += text;
}

ReplyParser::ReplyParser(ReplySyntax syntax) : syntax_(std::move(syntax)) {
  if (syntax_.reasoning == nullptr) return;
  phase_ = syntax_.starts_in_reasoning ? Phase::kReasoning : Phase::kStart;
  after_marker_ = syntax_.starts_in_reasoning;
}

std::vector<ReplyPart> ReplyParser::add(std::string_view chunk) {
  held_ += chunk;
  rest_ = held_;
  while (!rest_.empty() && step()) {
  }
  held_.erase(0, held_.size() - rest_.size());
  rest_ = {};
  return std::exchange(parts_, {});
}

std::vector<ReplyPart> ReplyParser::finish() {
  finishing_ = true;
  parts_ = add({});
  write(Kind::kArguments, std::exchange(value_, {}));
  write(Kind::kArguments, gemma_.take_unfinished());
  const Kind kind = in_reasoning() ? Kind::kReasoning : Kind::kText;
  write_prose(kind, std::exchange(held_, {}));
  if (!after_marker_) write(kind, std::exchange(space_, {}));
  return std::exchange(parts_, {});
}

bool ReplyParser::called_tools() const {
  return calls_ > 0 && phase_ != Phase::kJson && phase_ != Phase::kGemma && phase_ != Phase::kXml &&
         phase_ != Phase::kXmlValue;
}

bool ReplyParser::step() {
  switch (phase_) {
    case Phase::kStart:
      return read_start();
    case Phase::kReasoning:
      return read_reasoning();
    case Phase::kText:
      return read_text();
    case Phase::kJson:
      return read_json();
    case Phase::kGemma:
      return read_gemma();
    case Phase::kXml:
      return read_xml();
    case Phase::kXmlValue:
      return read_xml_value();
    case Phase::kTail:
      return read_tail();
    case Phase::kEnded:
      break;
  }
  take(rest_.size());
  return false;
}

bool ReplyParser::read_start() {
  take_space();
  const PatternMatch open = match(syntax_.reasoning->open);
  if (open.outcome == kPartial) return false;
  phase_ = open.outcome == kYes ? Phase::kReasoning : Phase::kText;
  if (open.outcome == kYes) drop_space();
  take(open.length);
  return true;
}

bool ReplyParser::read_reasoning() {
  const std::string_view close = syntax_.reasoning->close;
  write_prose(Kind::kReasoning, take(bytes_before(close, rest_, !finishing_)));
  if (!rest_.starts_with(close)) return false;
  take(close.size());
  drop_space();
  has_prose_ = false;
  phase_ = Phase::kText;
  return true;
}

bool ReplyParser::read_text() {
  const ToolFormat* format = syntax_.calls;
  if (format == nullptr || (has_prose_ && !syntax_.calls_after_text)) {
    write_prose(Kind::kText, take(rest_.size()));
    if (!after_marker_) write(Kind::kText, std::exchange(space_, {}));  // No marker can follow.
    return false;
  }
  take_space();
  if (rest_.empty()) return false;

  if (after_call_) {
    if (const auto next = read_head(format->next_heads, true); next != kNo) return next == kYes;
    const PatternMatch close = match_first(format->closes);
    if (close.outcome == kPartial) return false;
    after_call_ = false;
    if (close.length > 0) {
      take(close.length);
      drop_space();
      return true;
    }
  }
  // Under an output format, JSON without a marker is the answer.
  const bool may_be_bare = !has_prose_ && syntax_.calls_after_text;
  if (const auto first = read_head(format->first_heads, may_be_bare); first != kNo) {
    return first == kYes;
  }
  write_prose(Kind::kText, take(rest_.find_first_of("<[", 1)));  // How every marker starts.
  return true;
}

PatternMatch::Outcome ReplyParser::read_head(const std::vector<std::string>& heads,
                                             bool may_be_bare) {
  for (const std::string& head : heads) {
    if (is_bare(head) && !may_be_bare) continue;
    const PatternMatch found = match(head);
    if (found.outcome == kNo) continue;
    if (found.outcome == kYes) {
      if (is_bare(head) && !syntax_.tools->contains(found.name)) continue;
      begin_call(head, found);
    }
    return found.outcome;
  }
  return kNo;
}

void ReplyParser::begin_call(std::string_view head, const PatternMatch& found) {
  take(found.length);
  drop_space();
  if (calls_ > 0 && !syntax_.parallel_calls) {
    phase_ = Phase::kEnded;
    return;
  }
  ++calls_;
  write(Kind::kCall, found.name);
  if (head.ends_with("$j")) {
    json_ = {};
    phase_ = Phase::kJson;
  } else if (head.ends_with("$g")) {
    gemma_ = {};
    phase_ = Phase::kGemma;
  } else if (head.ends_with("$x")) {
    const auto tool = syntax_.tools->find(found.name);
    parameters_ = tool == syntax_.tools->end() ? nullptr : &tool->second;
    parameters_read_ = 0;
    write(Kind::kArguments, "{");
    phase_ = Phase::kXml;
  } else {
    write(Kind::kArguments, found.arguments.empty() ? "{}" : found.arguments);
    phase_ = Phase::kTail;
  }
}

bool ReplyParser::read_json() {
  write(Kind::kArguments, take(json_.scan(rest_)));
  if (json_.ended()) phase_ = Phase::kTail;
  return true;
}

bool ReplyParser::read_gemma() {
  write(Kind::kArguments, gemma_.read(rest_, !finishing_));
  if (gemma_.ended()) phase_ = Phase::kTail;
  return gemma_.ended();
}

// A call that is cut here stays open, so that nobody takes it for a whole one.
bool ReplyParser::read_xml() {
  take(rest_.find_first_not_of(kWhiteSpace));
  const PatternMatch open = match_start(kParameterOpen, rest_);
  if (open.outcome == kPartial) return false;
  if (open.outcome == kNo) {
    write(Kind::kArguments, "}");
    phase_ = Phase::kTail;
    return true;
  }
  value_types_.clear();
  if (parameters_ != nullptr) {
    const auto types = parameters_->find(open.name);
    if (types != parameters_->end()) value_types_ = types->second;
  }
  write(Kind::kArguments, parameters_read_++ > 0 ? ", \"" : "\"");
  write(Kind::kArguments, json_escaped(open.name));
  write(Kind::kArguments, is_only_string(value_types_) ? "\": \"" : "\": ");
  take(open.length);
  value_begun_ = false;
  phase_ = Phase::kXmlValue;
  return true;
}

bool ReplyParser::read_xml_value() {
  if (!std::exchange(value_begun_, true) && rest_.starts_with('\n')) take(1);
  size_t bytes = bytes_before(kParameterClose, rest_, !finishing_);
  const bool closed = rest_.substr(bytes).starts_with(kParameterClose);
  const size_t end = bytes + kParameterClose.size();
  if (bytes > 0 && rest_[bytes - 1] == '\n' && (closed || !finishing_)) --bytes;

  const bool streams = is_only_string(value_types_);
  if (streams) {
    write(Kind::kArguments, json_escaped(take(bytes)));
  } else {
    value_ += take(bytes);
  }
  if (!closed) return false;
  take(end - bytes);
  write(Kind::kArguments, streams ? "\"" : value_as_json(std::exchange(value_, {}), value_types_));
  phase_ = Phase::kXml;
  return true;
}

bool ReplyParser::read_tail() {
  const PatternMatch tail = match_first(syntax_.calls->tails);
  if (tail.outcome == kPartial) return false;
  take(tail.length);
  after_call_ = true;
  phase_ = Phase::kText;
  return true;
}

PatternMatch ReplyParser::match(std::string_view pattern) const {
  const PatternMatch found = match_start(pattern, rest_);
  return finishing_ && found.outcome == kPartial ? PatternMatch{kNo} : found;
}

PatternMatch ReplyParser::match_first(const std::vector<std::string>& patterns) const {
  for (const std::string& pattern : patterns) {
    if (const PatternMatch found = match(pattern); found.outcome != kNo) return found;
  }
  return {kNo};
}

std::string_view ReplyParser::take(size_t bytes) {
  const std::string_view taken = rest_.substr(0, bytes);
  rest_.remove_prefix(taken.size());
  return taken;
}

void ReplyParser::take_space() { space_ += take(rest_.find_first_not_of(kWhiteSpace)); }

void ReplyParser::drop_space() {
  space_.clear();
  after_marker_ = true;
}

// White space between a marker and prose is kept only where it parts two texts.
void ReplyParser::write_prose(Kind kind, std::string_view text) {
  const std::string_view words = trimmed(text);
  if (words.empty()) {
    space_ += text;
    return;
  }
  const size_t start = words.data() - text.data();
  space_ += text.substr(0, start);
  if (has_prose_ || !after_marker_) write(kind, space_);
  write(kind, words);
  space_ = text.substr(start + words.size());
  has_prose_ = true;
  after_marker_ = false;
}

}  // namespace warploom
