// The input is a model's reply, after two letters that choose its syntax. Its parts must not depend
// on where its chunks end. In Harmony, the bytes 1 to 7 are the markers.
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "fuzz/targets.h"
#include "text/harmony_parser.h"
#include "text/reply_formats.h"

namespace warploom::fuzz {
namespace {

ReplySyntax syntax_of(unsigned format, unsigned options) {
  static const auto tools = std::make_shared<const ToolTypes>(ToolTypes{
      {"weather", {{"city", {"string"}}, {"days", {"number"}}, {"note", {"string", "null"}}}},
      {"now", {}}});
  ReplySyntax syntax{.tools = tools, .parallel_calls = (options & 4) == 0};
  if (format >= tool_formats().size()) {
    syntax.calls = &harmony_calls();
    syntax.harmony = HarmonySyntax{.start = static_cast<HarmonyPlace>(options % 4)};
    return syntax;
  }
  syntax.calls = &tool_formats()[format];
  if (options % 4 < reasoning_formats().size())
    syntax.reasoning = &reasoning_formats()[options % 4];
  syntax.calls_after_text = (options & 8) == 0;
  syntax.starts_in_reasoning = syntax.reasoning != nullptr && (options & 16) != 0;
  return syntax;
}

// Chunks are whole characters, of about `chunk_bytes`.
template <typename Parser>
std::pair<std::vector<ReplyPart>, bool> parse(const ReplySyntax& syntax, std::string_view text,
                                              size_t chunk_bytes) {
  constexpr bool kHasMarkers = std::is_same_v<Parser, HarmonyParser>;
  Parser parser(syntax);
  std::vector<ReplyPart> parts;
  const auto take = [&](const std::vector<ReplyPart>& more) {
    for (const ReplyPart& part : more) add_part(parts, part.kind, part.text);
  };
  std::string chunk;
  for (const char byte : text) {
    const bool is_marker = kHasMarkers && byte >= 1 && byte <= 7;
    if (is_marker || (chunk.size() >= chunk_bytes && (byte & 0xC0) != 0x80)) {
      take(parser.add(std::exchange(chunk, {})));
    }
    if (!is_marker) {
      chunk += byte;
    } else if constexpr (kHasMarkers) {
      take(parser.add(static_cast<HarmonyMarker>(byte - 1)));
    }
  }
  take(parser.add(chunk));
  take(parser.finish());
  return {parts, parser.called_tools()};
}

std::string as_utf8(std::string_view bytes) {
  using Json = nlohmann::json;
  return Json::parse(Json(bytes).dump(-1, ' ', false, Json::error_handler_t::ignore));
}

}  // namespace

void reply(std::string_view input) {
  if (input.size() < 2) return;
  const ReplySyntax syntax = syntax_of((input[0] - 'a') & 15, input[1] - 'a');
  const std::string text = as_utf8(input.substr(2));
  const auto read = syntax.harmony ? parse<HarmonyParser> : parse<ReplyParser>;
  const auto whole = read(syntax, text, text.size());
  for (const size_t chunk_bytes : {1, 7}) {
    if (read(syntax, text, chunk_bytes) != whole) throw Error("the parts depend on the chunks");
  }
  for (const ReplyPart& part : whole.first) {
    if (as_utf8(part.text) != part.text) throw Error("a part is not UTF-8");
  }
}

}  // namespace warploom::fuzz
