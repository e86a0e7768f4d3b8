// JSON that is written as it is built. An answer never needs a tree: this way a chunk of a stream
// costs a few appends, and a million logprobs take no more memory than their text.
#pragma once

#include <concepts>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "server/json.h"

namespace warploom::openai {

class JsonText {
 public:
  JsonText() : text_("null") {}
  JsonText(std::string_view string);  // Bytes that are not UTF-8 become U+FFFD.
  JsonText(const std::string& string) : JsonText(std::string_view(string)) {}
  JsonText(const char* string) : JsonText(std::string_view(string)) {}
  JsonText(bool truth) : text_(truth ? "true" : "false") {}
  JsonText(std::integral auto number) : text_(std::to_string(number)) {}
  JsonText(double number);  // A finite one, with all the digits that give its bits back.

  static JsonText copy(const Field& field, const JsonText& if_absent = {});
  static JsonText object(std::initializer_list<std::pair<std::string_view, JsonText>> members = {});
  static JsonText list();

  template <typename Range>
  static JsonText list_of(const Range& items) {
    JsonText all = list();
    for (const auto& item : items) all.push(item);
    return all;
  }

  JsonText& add(std::string_view key, const JsonText& value);  // To an object without that key.
  JsonText& push(const JsonText& item);                        // To a list.

  bool empty() const { return text_ == "{}" || text_ == "[]"; }
  const std::string& text() const { return text_; }

 private:
  static JsonText written(std::string text);
  void reopen();

  std::string text_;
};

}  // namespace warploom::openai
