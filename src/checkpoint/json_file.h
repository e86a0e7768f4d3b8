// JSON as Python writes it. A bare NaN, Infinity or -Infinity is read in transformers' newer
// spelling, {"__float__": "NaN"}, and files are decoded as by ModelText.
//
// Each function returns an object, or throws an InputError that names the file. Size and depth are
// limited, so the result is safe to copy and to print.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace warploom {

// Keeps the order of keys. Look-up is linear, so an object may hold only 30,000 of them.
nlohmann::ordered_json read_json_file(const std::filesystem::path& path);

// Sorts the keys, of which there may be as many as a checkpoint has tensors.
nlohmann::json read_sorted_json_file(const std::filesystem::path& path);
nlohmann::json parse_sorted_json(std::string_view text, const std::string& origin);

}  // namespace warploom
