#include "server/openai/json_text.h"

#include <fmt/format.h>

#include <algorithm>

namespace warploom::openai {
namespace {

void append_string(std::string& out, std::string_view string) {
  const auto plain = [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; };
  if (std::ranges::all_of(string, plain)) {
    out.append(1, '"').append(string).append(1, '"');
  } else {
    out += to_json_string(string);
  }
}

}  // namespace

JsonText::JsonText(std::string_view string) { append_string(text_, string); }

JsonText::JsonText(double number) : text_(fmt::format("{}", number)) {}

JsonText JsonText::copy(const Field& field, const JsonText& if_absent) {
  return field ? written(to_text(field.json())) : if_absent;
}

JsonText JsonText::object(std::initializer_list<std::pair<std::string_view, JsonText>> members) {
  JsonText all = written("{}");
  for (const auto& [key, value] : members) all.add(key, value);
  return all;
}

JsonText JsonText::list() { return written("[]"); }

JsonText& JsonText::add(std::string_view key, const JsonText& value) {
  reopen();
  append_string(text_, key);
  text_.append(1, ':').append(value.text_).append(1, '}');
  return *this;
}

JsonText& JsonText::push(const JsonText& item) {
  reopen();
  text_.append(item.text_).append(1, ']');
  return *this;
}

JsonText JsonText::written(std::string text) {
  JsonText value;
  value.text_ = std::move(text);
  return value;
}

void JsonText::reopen() {
  if (empty()) {
    text_.pop_back();
  } else {
    text_.back() = ',';
  }
}

}  // namespace warploom::openai
