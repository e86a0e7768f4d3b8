#include "text/reply_reader.h"

#include <utility>

#include "text/reply_formats.h"

namespace warploom {
namespace {

ReplyTextOptions with_markers(ReplyTextOptions options, const ReplySyntax& syntax) {
  if (const ToolFormat* format = syntax.calls) options.markers = format->markers;
  if (const ReasoningFormat* format = syntax.reasoning) {
    options.markers.insert(options.markers.end(), {format->open_marker(), format->close});
  }
  return options;
}

std::variant<ReplyParser, HarmonyParser> parser_for(const ReplySyntax& syntax) {
  if (syntax.harmony) return HarmonyParser(syntax);
  return ReplyParser(syntax);
}

void add_all(std::vector<ReplyPart>& parts, const std::vector<ReplyPart>& more) {
  for (const ReplyPart& part : more) add_part(parts, part.kind, part.text);
}

}  // namespace

ReplyReader::ReplyReader(const Tokenizer& tokenizer, const ReplySyntax& syntax,
                         StopStrings stop_strings, std::span<const TokenId> context,
                         ReplyTextOptions options)
    : tokenizer_(&tokenizer),
      harmony_(syntax.harmony),
      text_(tokenizer, std::move(stop_strings), context, with_markers(std::move(options), syntax)),
      parser_(parser_for(syntax)) {}

std::vector<ReplyPart> ReplyReader::add(TokenId token) {
  if (const auto marker = marker_of(token)) return add_marker(token, *marker);
  const bool was_in_header = in_header();
  std::vector<ReplyPart> parts = parse(text_.add(token, /*may_stop=*/!was_in_header));
  last_characters_ = text_.last_characters();
  if (in_header() && !was_in_header) add_all(parts, parse(text_.finish()));
  return parts;
}

std::vector<ReplyPart> ReplyReader::add_without_text(TokenId token) {
  if (const auto marker = marker_of(token)) return add_marker(token, *marker);
  last_characters_ = tokenizer_->token_text(token);
  return {};
}

std::vector<ReplyPart> ReplyReader::finish() {
  std::vector<ReplyPart> parts = parse(text_.finish());
  last_characters_ = text_.last_characters();
  add_all(parts, std::visit([](auto& parser) { return parser.finish(); }, parser_));
  return parts;
}

bool ReplyReader::in_reasoning() const {
  return std::visit([](const auto& parser) { return parser.in_reasoning(); }, parser_);
}

bool ReplyReader::ended() const {
  return text_.stopped() || std::visit([](const auto& parser) { return parser.ended(); }, parser_);
}

bool ReplyReader::called_tools() const {
  return std::visit([](const auto& parser) { return parser.called_tools(); }, parser_);
}

bool ReplyReader::in_header() const {
  return harmony_ && std::get<HarmonyParser>(parser_).in_header();
}

std::optional<HarmonyMarker> ReplyReader::marker_of(TokenId token) const {
  return harmony_ ? harmony_->tokens.marker_of(token) : std::nullopt;
}

// A marker ends a stretch of text, so neither a character nor a stop string spans it.
std::vector<ReplyPart> ReplyReader::add_marker(TokenId token, HarmonyMarker marker) {
  std::vector<ReplyPart> parts = parse(text_.finish());
  last_characters_ = text_.last_characters() + tokenizer_->token_text(token);
  if (text_.stopped()) return parts;
  text_.add(token, /*may_stop=*/false);  // It counts towards min_tokens.
  add_all(parts, std::get<HarmonyParser>(parser_).add(marker));
  return parts;
}

std::vector<ReplyPart> ReplyReader::parse(const std::string& text) {
  return std::visit([&](auto& parser) { return parser.add(text); }, parser_);
}

}  // namespace warploom
