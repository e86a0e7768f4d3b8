// JSON as every protocol reads and writes it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "backend/sampling.h"
#include "text/json_text.h"

namespace warploom {

using Json = nlohmann::ordered_json;

inline constexpr size_t kMaxJsonDepth = 64;
inline constexpr size_t kMaxJsonValues = 4'000'000;
inline constexpr size_t kMaxJsonNodes =
    500'000;  // Of those, the ones that take memory of their own.
// An ordered object finds a key by walking them all, so the time to read one is quadratic.
inline constexpr size_t kMaxJsonObjectKeys = 2048;
inline constexpr size_t kMaxJsonKeys = 200'000;

// A Json's own destructor allocates, and so would end a process whose memory has run out.
struct DeleteBody {
  void operator()(Json* json) const;
};
using Body = std::unique_ptr<Json, DeleteBody>;

// Throws InputError unless `text` is a JSON object within the limits above.
Body parse_body(std::string_view text);
bool body_has(std::string_view text, const std::string& key);  // Throws the same.

std::string to_json_string(std::string_view text);  // As in `to_text`.

// A value in a request's body, which outlives it. Null counts as absent. Reading a value as what it
// is not, or one that is absent without a fallback, throws a FieldError that names it.
class Field {
 public:
  explicit Field(const Json& body) : value_(&body) {}

  explicit operator bool() const { return value_ != nullptr; }
  const std::string& name() const { return name_; }  // Such as "messages[0].role".
  const Json& json() const { return *value_; }       // Of a field that is present.
  bool is_string() const;
  bool is_list() const;

  // An absent object has no members, and an absent list no items.
  Field operator[](const std::string& key) const;
  std::vector<std::string> keys() const;
  size_t size() const;
  Field item(size_t index) const;

  const std::string& string() const;
  bool boolean(bool fallback) const;
  float number(std::optional<float> fallback = {}) const;
  int integer(int least, int most = std::numeric_limits<int>::max()) const;
  uint64_t bits() const;  // Of any signed or unsigned 64-bit integer.
  std::vector<std::string> strings() const;
  std::vector<TokenId> tokens() const;

  // Throws "NAME must be `expected`, but it is VALUE".
  [[noreturn]] void refuse(std::string_view expected) const;

 private:
  Field(const Json* value, std::string name);

  const Json* value_;
  std::string name_;
};

}  // namespace warploom
