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

// Builds a document, and throws at the first error or the first limit passed. An object's members
// wait in a list until it ends, as one that grows copies all that it has.
class BodyReader final : public nlohmann::json_sax<Json> {
 public:
  BodyReader() { open_.push_back({Body(new Json(Json::array()))}); }

  Body take() { return Body(new Json(std::move(open_.front().values->front()))); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string&) override { return add(value); }
  bool string(std::string& text) override { return count_node() && add(std::move(text)); }
  bool binary(binary_t&) override { return false; }
  bool start_object(size_t) override { return enter(); }
  bool start_array(size_t) override { return enter(); }
  bool end_array() override { return leave(std::move(open_.back().values)); }

  bool end_object() override {
    const auto& [values, keys] = open_.back();
    Body object(new Json(Json::object()));
    object->get_ref<Json::object_t&>().reserve(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) (*object)[keys[i]].swap((*values)[i]);
    return leave(std::move(object));
  }

  bool key(std::string& name) override {
    open_.back().keys.push_back(std::move(name));
    return within(open_.back().keys.size(), kMaxJsonObjectKeys, "keys in one object") &&
           within(++keys_, kMaxJsonKeys, "keys");
  }

  bool parse_error(size_t, const std::string&, const Json::exception& error) override {
    const std::string_view what =
        error.what();  // "[json.exception.parse_error.101] parse error..."
    throw InputError("the body is not valid JSON: {}", shortened(what.substr(what.find(' ') + 1)));
  }

 private:
  struct Open {
    Body values;
    std::vector<std::string> keys;
  };

  static bool within(size_t count, size_t limit, std::string_view what) {
    if (count > limit) throw InputError("the body's JSON may have at most {} {}", limit, what);
    return true;
  }

  bool count_node() { return within(++nodes_, kMaxJsonNodes, "strings, lists and objects"); }

  template <typename Value>
  bool add(Value&& value) {
    open_.back().values->emplace_back(std::forward<Value>(value));
    return within(++values_, kMaxJsonValues, "values");
  }

  bool enter() {
    open_.push_back({Body(new Json(Json::array()))});
    return count_node() && within(open_.size() - 1, kMaxJsonDepth, "levels of nesting");
  }

  bool leave(Body whole) {
    open_.pop_back();
    return add(std::move(*whole));
  }

  size_t values_ = 0;
  size_t nodes_ = 0;
  size_t keys_ = 0;
  std::vector<Open> open_;  // A list for the document, and each list or object that has not ended.
};

void empty_out(Json& json) {
  if (!json.is_structured()) return;
  for (Json& member : json) empty_out(member);
  json.clear();
}

// 5.0 is as good as 5: some clients have only one kind of number.
bool is_integer_in(const Json& value, int64_t least, int64_t most) {
  if (!value.is_number()) return false;
  const double number = value.get<double>();
  return number == std::floor(number) && number >= static_cast<double>(least) &&
         number <= static_cast<double>(most);
}

}  // namespace

void DeleteBody::operator()(Json* json) const {
  empty_out(*json);
  delete json;
}

Body parse_body(std::string_view text) {
  BodyReader reader;
  Json::sax_parse(text, &reader);
  Body body = reader.take();
  if (!body->is_object()) {
    throw InputError("the body must be a JSON object, but it is {}", shortened(text));
  }
  return body;
}

bool body_has(std::string_view text, const std::string& key) {
  return static_cast<bool>(Field(*parse_body(text))[key]);
}

std::string to_json_string(std::string_view text) { return to_text(text); }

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

std::vector<std::string> Field::strings() const {
  std::vector<std::string> strings(size());
  for (size_t i = 0; i < strings.size(); ++i) strings[i] = item(i).string();
  return strings;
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
