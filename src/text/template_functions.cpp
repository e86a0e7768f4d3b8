#include "text/template_functions.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <nlohmann/json.hpp>
#include <optional>

#include "base/error.h"

namespace warploom {
namespace {

using Json = nlohmann::ordered_json;

class Arguments {
 public:
  explicit Arguments(std::string_view json) : all_(Json::parse(json)) {}

  // Null when it is not given.
  const Json& get(size_t position, const char* keyword) const {
    if (position < all_[0].size()) return all_[0][position];
    return all_[1].contains(keyword) ? all_[1][keyword] : none_;
  }

 private:
  Json all_;
  Json none_;
};

bool is_true(const Json& flag) { return flag.is_boolean() ? flag.get<bool>() : flag > 0; }

class PythonJson {
 public:
  explicit PythonJson(const Arguments& arguments)
      : ensure_ascii_(is_true(arguments.get(1, "ensure_ascii"))),
        sort_keys_(is_true(arguments.get(4, "sort_keys"))) {
    if (const Json& indent = arguments.get(2, "indent"); !indent.is_null()) {
      indent_ = indent.is_string() ? indent.get<std::string>()
                                   : std::string(std::max(indent.get<int>(), 0), ' ');
      item_separator_.pop_back();  // No space at the end of a line.
    }
    if (const Json& separators = arguments.get(3, "separators"); !separators.is_null()) {
      item_separator_ = separators.at(0).get<std::string>();
      key_separator_ = separators.at(1).get<std::string>();
    }
  }

  void write(const Json& value, int depth, std::string& out) const {
    if (value.is_structured() && !value.empty()) {
      write_items(value, depth, out);
    } else if (value.is_number_float()) {
      // fmt and Python agree on the shortest digits and on when to use an exponent.
      const std::string digits = fmt::format("{}", value.get<double>());
      out += digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits;
    } else {
      out += value.dump(-1, ' ', ensure_ascii_, Json::error_handler_t::replace);
    }
  }

 private:
  void write_items(const Json& value, int depth, std::string& out) const {
    const bool object = value.is_object();
    std::vector<Json::const_iterator> items;
    for (auto item = value.begin(); item != value.end(); ++item) items.push_back(item);
    if (object && sort_keys_) {
      std::ranges::sort(items, [](const auto& a, const auto& b) { return a.key() < b.key(); });
    }
    out += object ? '{' : '[';
    for (size_t i = 0; i < items.size(); ++i) {
      if (i > 0) out += item_separator_;
      start_line(depth + 1, out);
      if (object) out += Json(items[i].key()).dump(-1, ' ', ensure_ascii_) + key_separator_;
      write(*items[i], depth + 1, out);
    }
    start_line(depth, out);
    out += object ? '}' : ']';
  }

  void start_line(int depth, std::string& out) const {
    if (!indent_) return;
    out += '\n';
    for (int i = 0; i < depth; ++i) out += *indent_;
  }

  bool ensure_ascii_;
  bool sort_keys_;
  std::optional<std::string> indent_;
  std::string item_separator_ = ", ";
  std::string key_separator_ = ": ";
};

std::string strftime_now(const std::string& format) {
  const std::tm now = fmt::localtime(std::time(nullptr));
  std::array<char, 1024> text{};
  return {text.data(), std::strftime(text.data(), text.size(), format.c_str(), &now)};
}

}  // namespace

std::string python_json(const Json& value) {
  std::string out;
  PythonJson(Arguments("[[], {}]")).write(value, 0, out);
  return out;
}

std::string call_template_function(std::string_view name, std::string_view arguments) {
  const Arguments given(arguments);
  if (name == "tojson") {
    std::string out;
    PythonJson(given).write(given.get(0, "x"), 0, out);
    return out;
  }
  if (name == "strftime_now") return strftime_now(given.get(0, "format").get<std::string>());
  const Json& message = given.get(0, "message");
  throw InputError("{}", message.is_string() ? message.get<std::string>() : message.dump());
}

}  // namespace warploom
