#include "text/reply_text.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "text/bridge.h"

namespace warploom {
namespace {

// How many of the last bytes begin a character that more bytes could complete.
size_t unfinished_bytes(std::string_view bytes) {
  for (size_t count = 1; count <= std::min<size_t>(bytes.size(), 3); ++count) {
    const size_t ones = std::countl_one(static_cast<uint8_t>(bytes[bytes.size() - count]));
    if (ones != 1) return ones > count ? count : 0;  // One marks a continuation byte.
  }
  return 0;
}

}  // namespace

// Knuth, Morris and Pratt's search for one string in a stream of bytes.
struct StopStrings::Table {
  explicit Table(std::string text) : stop(std::move(text)), border(stop.size()) {
    for (size_t i = 1; i < stop.size(); ++i) border[i] = extend(border[i - 1], stop[i]);
  }

  // From the length of the longest prefix that ends the stream, to that after one more byte.
  size_t extend(size_t length, char byte) const {
    while (length > 0 && (length == stop.size() || stop[length] != byte))
      length = border[length - 1];
    return stop[length] == byte ? length + 1 : 0;
  }

  std::string stop;
  std::vector<size_t> border;  // [i]: the longest proper prefix that also ends stop[0..i].
};

StopStrings::StopStrings(const std::vector<std::string>& strings) {
  std::vector<Table> tables;
  for (const std::string& stop : strings) {
    if (!stop.empty()) tables.emplace_back(bridge::valid_utf8(stop));
  }
  tables_ = std::make_shared<const std::vector<Table>>(std::move(tables));
}

struct ReplyText::State {
  const Tokenizer* tokenizer = nullptr;
  ReplyTextOptions options;
  std::shared_ptr<const std::vector<StopStrings::Table>> stops;
  std::vector<size_t> matched;  // For each of `stops`.
  int64_t tokens = 0;
  std::string bytes;  // The start of a character.
  std::string last;   // last_characters().
  std::string held;   // Whole characters that may be the start of a stop string.
  bool started = false;
  std::optional<std::string> stop_string;

  // Byte by byte, so that the way a text is cut into tokens does not matter: the stop string that
  // ends first wins, and of several that end together, the longest.
  std::string pass(std::string_view text) {
    for (const char byte : text) {
      held += byte;
      for (size_t i = 0; i < matched.size(); ++i) {
        const StopStrings::Table& table = (*stops)[i];
        matched[i] = table.extend(matched[i], byte);
        if (matched[i] < table.stop.size() || tokens <= options.min_tokens) continue;
        if (!stop_string || matched[i] > stop_string->size()) stop_string = table.stop;
      }
      if (stop_string) {
        return held.substr(0, held.size() - (options.keep_stop_string ? 0 : stop_string->size()));
      }
    }
    const size_t keep = matched.empty() ? 0 : std::ranges::max(matched);
    std::string certain = held.substr(0, held.size() - (options.keep_stop_string ? 0 : keep));
    held.erase(0, certain.size());
    return certain;
  }

  bool keeps(TokenId token, std::string_view spelling) const {
    return tokenizer->is_text(token) || (options.keep_special_tokens && !spelling.empty()) ||
           std::ranges::any_of(options.markers,
                               [&](std::string_view marker) { return spelling.ends_with(marker); });
  }
};

ReplyText::ReplyText(const Tokenizer& tokenizer, StopStrings stop_strings,
                     std::span<const TokenId> context, ReplyTextOptions options)
    : state_(std::make_unique<State>()) {
  state_->tokenizer = &tokenizer;
  state_->options = std::move(options);
  state_->stops = std::move(stop_strings.tables_);
  if (state_->stops) state_->matched.resize(state_->stops->size());
  state_->started = std::ranges::any_of(context, [&](TokenId id) { return tokenizer.is_text(id); });
}

ReplyText::~ReplyText() = default;
ReplyText::ReplyText(ReplyText&& other) noexcept = default;
ReplyText& ReplyText::operator=(ReplyText&& other) noexcept = default;

std::string ReplyText::add(TokenId token, bool may_stop) {
  State& state = *state_;
  if (stopped()) return {};
  ++state.tokens;
  std::string added = state.tokenizer->token_bytes(token);
  if (!state.keeps(token, added)) {
    state.last = bridge::valid_utf8(added);
    return {};
  }
  if (!state.started && added == bridge::valid_utf8(added)) {
    added = state.tokenizer->decode({&token, 1}, SpecialTokens::kWith);  // May drop a space.
  }
  state.started = true;

  state.bytes += added;
  const size_t whole = state.bytes.size() - unfinished_bytes(state.bytes);
  state.last = bridge::valid_utf8(std::string_view(state.bytes).substr(0, whole));
  state.bytes.erase(0, whole);
  return may_stop ? state.pass(state.last) : state.last;
}

std::string ReplyText::finish() {
  State& state = *state_;
  state.last.clear();
  if (stopped()) return {};
  state.last = bridge::valid_utf8(state.bytes);
  std::string text = state.pass(state.last);
  if (!stopped()) text += state.held;
  state.bytes.clear();
  state.held.clear();
  std::ranges::fill(state.matched, 0);
  return text;
}

const std::string& ReplyText::last_characters() const { return state_->last; }

const std::optional<std::string>& ReplyText::stop_string() const { return state_->stop_string; }

}  // namespace warploom
