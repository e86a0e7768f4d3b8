#include "checkpoint/hf_config.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <span>

#include "base/error.h"
#include "base/excerpt.h"
#include "checkpoint/json_file.h"

namespace warploom {
namespace {

using Json = nlohmann::json;

bool is_number_in(const Json& value, double min, double max) {
  return value.is_number() && value.get<double>() >= min && value.get<double>() <= max;
}

// 4096.0 counts: some tools write every number so.
bool is_int_in(const Json& value, int min, int max) {
  return is_number_in(value, min, max) && std::floor(value.get<double>()) == value.get<double>();
}

std::span<const Json> as_list(const Json* value) {
  if (value == nullptr) return {};
  if (value->is_array()) return value->get_ref<const Json::array_t&>();
  return {value, 1};
}

}  // namespace

HfConfig::HfConfig(const std::filesystem::path& path)
    : object_(std::make_shared<const Json>(read_sorted_json_file(path))),
      origin_(path.string() + ": ") {}

const Json* HfConfig::find(std::string_view key) const {
  const auto found = object_->find(std::string(key));
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

bool HfConfig::has(std::string_view key) const { return find(key) != nullptr; }

bool HfConfig::is_null(std::string_view key) const {
  return object_->contains(std::string(key)) && !has(key);
}

bool HfConfig::is_on(std::string_view key) const {
  return has(key) && *find(key) != false && !find(key)->empty();
}

std::vector<std::string> HfConfig::keys() const {
  std::vector<std::string> names;
  for (const auto& item : object_->items()) names.push_back(item.key());
  return names;
}

bool HfConfig::is_string(std::string_view key) const { return has(key) && find(key)->is_string(); }

int HfConfig::get_int(std::string_view key, Range<int> range, std::optional<int> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback && *fallback >= range.min && *fallback <= range.max) {
    return *fallback;
  }
  if (value == nullptr || !is_int_in(*value, range.min, range.max)) {
    refuse(key, fmt::format("set it to a whole number from {} to {}", range.min, range.max));
  }
  return value->get<int>();
}

double HfConfig::get_number(std::string_view key, Range<double> range,
                            std::optional<double> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr || !is_number_in(*value, range.min, range.max)) {
    refuse(key, fmt::format("set it to a number from {:g} to {:g}", range.min, range.max));
  }
  return value->get<double>();
}

bool HfConfig::get_bool(std::string_view key, bool fallback) const {
  const Json* value = find(key);
  if (value == nullptr) return fallback;
  if (!value->is_boolean()) refuse(key, "set it to true or false");
  return value->get<bool>();
}

std::string HfConfig::get_string(std::string_view key, std::optional<std::string> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return *std::move(fallback);
  if (value == nullptr || !value->is_string()) refuse(key, "set it to a string");
  return value->get<std::string>();
}

std::vector<int> HfConfig::get_ints(std::string_view key) const {
  std::vector<int> values;
  for (const Json& value : as_list(find(key))) {
    if (!is_int_in(value, std::numeric_limits<int>::min(), std::numeric_limits<int>::max())) {
      refuse(key, "set it to a 32-bit whole number or a list of them");
    }
    values.push_back(value.get<int>());
  }
  return values;
}

std::vector<double> HfConfig::get_numbers(std::string_view key, Range<double> range) const {
  std::vector<double> values;
  for (const Json& value : as_list(find(key))) {
    if (!is_number_in(value, range.min, range.max)) {
      refuse(key,
             fmt::format("set it to a list of numbers from {:g} to {:g}", range.min, range.max));
    }
    values.push_back(value.get<double>());
  }
  return values;
}

std::vector<std::string> HfConfig::get_strings(std::string_view key) const {
  std::vector<std::string> values;
  for (const Json& value : as_list(find(key))) {
    if (!value.is_string()) refuse(key, "set it to a list of strings");
    values.push_back(value.get<std::string>());
  }
  return values;
}

std::optional<HfConfig> HfConfig::section(std::string_view key) const {
  const Json* value = find(key);
  if (value == nullptr || value->empty()) return std::nullopt;
  if (!value->is_object()) refuse(key, "set it to an object or null");
  HfConfig nested = *this;
  nested.object_ = {object_, value};
  nested.origin_ += excerpt(key) + ".";
  return nested;
}

std::vector<HfConfig> HfConfig::sections() const {
  std::vector<HfConfig> nested;
  for (const auto& [key, value] : object_->items()) {
    if (value.is_object() && !value.empty()) nested.push_back(*section(key));
  }
  return nested;
}

void HfConfig::require(std::string_view key, bool supported) const {
  if (get_bool(key, supported) != supported) {
    refuse(key, fmt::format("only {} is supported, so choose another model", supported));
  }
}

void HfConfig::refuse(std::string_view key, std::string_view remedy) const {
  const auto found = object_->find(std::string(key));
  const std::string value = found == object_->end() ? "missing" : excerpt(found->dump());
  throw InputError("{}{} is {}; {}", origin_, key, value, remedy);
}

}  // namespace warploom
