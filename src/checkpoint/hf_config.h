#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace warploom {

// Both ends included.
template <typename T>
struct Range {
  T min;
  T max;
};

// One object of a Hugging Face config file. A key that is absent or null takes its fallback, and is
// an error without one. Errors are InputErrors that name the file, the key and its value.
class HfConfig {
 public:
  explicit HfConfig(const std::filesystem::path& path);

  bool has(std::string_view key) const;      // Present and not null.
  bool is_null(std::string_view key) const;  // Present and null.
  bool is_string(std::string_view key) const;
  bool is_on(std::string_view key) const;  // Has a value other than false, [] and {}.
  std::vector<std::string> keys() const;

  int get_int(std::string_view key, Range<int> range, std::optional<int> fallback = {}) const;
  double get_number(std::string_view key, Range<double> range,
                    std::optional<double> fallback = {}) const;
  bool get_bool(std::string_view key, bool fallback) const;
  std::string get_string(std::string_view key, std::optional<std::string> fallback = {}) const;

  // Empty when absent. A lone value counts as a list of one.
  std::vector<int> get_ints(std::string_view key) const;
  std::vector<double> get_numbers(std::string_view key, Range<double> range) const;
  std::vector<std::string> get_strings(std::string_view key) const;

  // A nested object, unless it is absent, null or empty.
  std::optional<HfConfig> section(std::string_view key) const;
  // Those of its values that `section` would give. Others are skipped.
  std::vector<HfConfig> sections() const;

  // Refuses a switch that is present and has the value that we would compute wrongly.
  void require(std::string_view key, bool supported) const;
  // Throws "FILE: KEY is VALUE; REMEDY".
  [[noreturn]] void refuse(std::string_view key, std::string_view remedy) const;

 private:
  const nlohmann::json* find(std::string_view key) const;  // Null unless has(key).

  std::shared_ptr<const nlohmann::json> object_;
  std::string origin_;  // "FILE: " or "FILE: SECTION."
};

}  // namespace warploom
