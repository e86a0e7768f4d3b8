#include "text/gemma_arguments.h"

#include <utility>

#include "text/call_pattern.h"
#include "text/json_text.h"
#include "text/reply_formats.h"

namespace warploom {

std::string GemmaArguments::read(std::string_view& text, bool may_grow) {
  for (bool goes_on = true; goes_on && !ended_ && !text.empty();) {
    if (in_string_) {
      goes_on = read_string(text, may_grow);
    } else if (text.front() == '<' && !in_json_string_) {
      goes_on = read_marker(text, may_grow);
    } else {
      read_character(text.front());
      text.remove_prefix(1);
    }
  }
  return std::exchange(json_, {});
}

std::string GemmaArguments::take_unfinished() {
  const std::string word = std::exchange(word_, {});
  return at_key_ && !word.empty() ? '"' + json_escaped(word) : word;
}

bool GemmaArguments::read_string(std::string_view& text, bool may_grow) {
  const size_t bytes = bytes_before(kGemmaQuote, text, may_grow);
  json_ += json_escaped(text.substr(0, bytes));
  text.remove_prefix(bytes);
  return text.starts_with(kGemmaQuote) && read_marker(text, may_grow);
}

bool GemmaArguments::read_marker(std::string_view& text, bool may_grow) {
  const bool is_quote = text.starts_with(kGemmaQuote);
  if (!is_quote && kGemmaQuote.starts_with(text)) {
    // A reply that is cut here leaves its call open, so that nobody takes it for a whole one.
    if (!may_grow) word_ += std::exchange(text, text.substr(text.size()));
    return false;
  }
  end_word();
  ended_ = !is_quote;
  if (is_quote) {
    text.remove_prefix(kGemmaQuote.size());
    json_ += '"';
    in_string_ = !in_string_;
  }
  return true;
}

void GemmaArguments::read_character(char c) {
  const auto is_in = [c](std::string_view set) { return set.find(c) != std::string_view::npos; };
  if (in_json_string_) {
    json_ += c;
    in_json_string_ = escaped_ || c != '"';
    escaped_ = !escaped_ && c == '\\';
    return;
  }
  // A key may have brackets, and a value colons.
  if (!is_in(word_.empty() ? "{}[],:\"" : at_key_ ? ":}" : ",]}")) {
    if (!word_.empty() || !is_in(kWhiteSpace)) word_ += c;
    return;
  }
  end_word();
  json_ += c;
  if (c == '"') {
    in_json_string_ = true;
    return;
  }
  if (is_in(",:")) json_ += ' ';
  if (is_in("{[")) open_ += c;
  if (is_in("}]")) open_.pop_back();
  ended_ = open_.empty();
  at_key_ = is_in("{,") && open_.ends_with('{');
}

void GemmaArguments::end_word() {
  if (word_.empty()) return;
  json_ += at_key_ ? '"' + json_escaped(trimmed(word_)) + '"' : value_as_json(trimmed(word_), {});
  word_.clear();
}

}  // namespace warploom
