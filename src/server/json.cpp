#include "server/json.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace warploom {
namespace {

constexpr size_t kQuotedBytes = 200;

std::string shortened(std::string_view text) {
  return text.size() <= kQuotedBytes ? std::string(text)
                                     : fmt::format("{}...", text.substr(0, kQuotedBytes));
}

// Reads a document without building it, and throws at the first error or the first limit passed.
class LimitCheck final : public nlohmann::json_sax<Json> {
 public:
  bool null() override { return value(); }
  bool boolean(bool) override { return value(); }
  bool number_integer(int64_t) override { return value(); }
  bool number_unsigned(uint64_t) override { return value(); }
  bool number_float(double, const std::string&) override { return value(); }
  bool string(std::string&) override { return value(); }
  bool binary(binary_t&) override { return value(); }
  bool start_object(size_t) override { return enter(); }
  bool start_array(size_t) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(std::string&) override {
    return within(++open_keys_.back(), kMaxJsonObjectKeys, "keys in one object") &&
           within(++keys_, kMaxJsonKeys, "keys");
  }

  bool parse_error(size_t, const std::string&, const Json::exception& error) override {
    const std::string_view what =
        error.what();  // "[json.exception.parse_error.101] parse error..."
    throw InputError("the body is not valid JSON: {}", shortened(what.substr(what.find(' ') + 1)));
  }

 private:
  static bool within(size_t count, size_t limit, std::string_view what) {
    if (count > limit) throw InputError("the body's JSON may have at most {} {}", limit, what);
    return true;
  }

  bool value() { return within(++values_, kMaxJsonValues, "values"); }

  bool enter() {
    open_keys_.push_back(0);
    return value() && within(open_keys_.size(), kMaxJsonDepth, "levels of nesting");
  }

  bool leave() {
    open_keys_.pop_back();
    return true;
  }

  size_t values_ = 0;
  size_t keys_ = 0;
  std::vector<size_t> open_keys_;  // So far, of each list or object that has not ended.
};

// 5.0 is as good as 5: some clients have only one kind of number.
bool is_integer_in(const Json& value, int64_t least, int64_t most) {
  if (!value.is_number()) return false;
  const double number = value.get<double>();
  return number == std::floor(number) && number >= static_cast<double>(least) &&
         number <= static_cast<double>(most);
}

}  // namespace

Json parse_body(std::string_view text) {
  LimitCheck check;
  Json::sax_parse(text, &check);
  Json body = Json::parse(text);
  if (!body.is_object()) {
    throw InputError("the body must be a JSON object, but it is {}", shortened(text));
  }
  return body;
}

bool body_has(std::string_view text, const std::string& key) {
  const Json body = parse_body(text);
  return static_cast<bool>(Field(body)[key]);
}

std::string to_json_string(std::string_view text) { return to_text(text); }

std::string to_text(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Field::Field(const Json* value, std::string name)
    : value_(value == nullptr || value->is_null() ? nullptr : value), name_(std::move(name)) {}

bool Field::is_string() const { return *this && value_->is_string(); }

bool Field::is_list() const { return *this && value_->is_array(); }

Field Field::operator[](const std::string& key) const {
  if (*this && !value_->is_object()) refuse("an object");
  return {*this && value_->contains(key) ? &value_->at(key) : nullptr,
          name_.empty() ? key : name_ + "." + key};
}

std::vector<std::string> Field::keys() const {
  if (!*this) return {};
  if (!value_->is_object()) refuse("an object");
  std::vector<std::string> keys;
  for (const auto& member : value_->items()) keys.push_back(member.key());
  return keys;
}

size_t Field::size() const {
  if (!*this) return 0;
  if (!value_->is_array()) refuse("a list");
  return value_->size();
}

Field Field::item(size_t index) const {
  return {index < size() ? &value_->at(index) : nullptr, fmt::format("{}[{}]", name_, index)};
}

const std::string& Field::string() const {
  if (!is_string()) refuse("a string");
  return value_->get_ref<const std::string&>();
}

bool Field::boolean(bool fallback) const {
  if (!*this) return fallback;
  if (!value_->is_boolean()) refuse("true or false");
  return value_->get<bool>();
}

float Field::number(std::optional<float> fallback) const {
  if (!*this && fallback) return *fallback;
  if (!*this || !value_->is_number()) refuse("a number");
  if (std::abs(value_->get<double>()) > std::numeric_limits<float>::max()) {
    refuse("within the range of a 32-bit float");
  }
  return value_->get<float>();
}

int Field::integer(int least, int most) const {
  if (!*this || !is_integer_in(*value_, least, most)) {
    refuse(fmt::format("an integer from {} to {}", least, most));
  }
  return value_->get<int>();
}

uint64_t Field::bits() const {
  // Past 2^53, a float may be another integer than the one that the client wrote.
  constexpr int64_t kExact = (int64_t{1} << 53) - 1;
  if (*this && value_->is_number_float() && is_integer_in(*value_, -kExact, kExact)) {
    return static_cast<uint64_t>(value_->get<int64_t>());
  }
  if (!*this || !value_->is_number_integer()) refuse("a 64-bit integer");
  return value_->get<uint64_t>();
}

std::vector<TokenId> Field::tokens() const {
  std::vector<TokenId> tokens(size());
  for (size_t i = 0; i < tokens.size(); ++i) {
    const Json& id = value_->at(i);
    if (!is_integer_in(id, 0, std::numeric_limits<TokenId>::max())) {
      throw FieldError(name_, "{}[{}] must be a token id, but it is {}", name_, i,
                       shortened(to_text(id)));
    }
    tokens[i] = id.get<TokenId>();
  }
  return tokens;
}

void Field::refuse(std::string_view expected) const {
  throw FieldError(name_, "{} must be {}, but it is {}", name_, expected,
                   *this ? shortened(to_text(*value_)) : "missing");
}

}  // namespace warploom
