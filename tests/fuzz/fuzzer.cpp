// libFuzzer's entry points. FUZZ_TARGET names the target, and FUZZ_WORDS a dictionary.
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "fuzz/targets.h"

// NOLINTBEGIN(readability-identifier-naming): the names are libFuzzer's.
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace {

using Json = nlohmann::ordered_json;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// Mutations of bytes rarely leave JSON whole, and so would rarely get past its parser.
class JsonMutator {
 public:
  explicit JsonMutator(unsigned seed) : random_(seed) {}

  void mutate(Json& root) {
    collect(root);
    Json& node = *pick(nodes_);
    const bool has_children = node.is_structured() && !node.empty();
    if (has_children && one_in(4)) {
      node.erase(std::next(node.begin(), below(node.size())));
    } else if (node.is_object()) {
      Json value = any_value();
      node[word()] = std::move(value);
    } else if (has_children && !one_in(4)) {
      node.insert(node.end(), one_in(8) ? below(100) : 1, Json(one_in(2) ? node[0] : any_value()));
    } else if (node.is_string() && !one_in(3)) {
      std::string text = node;
      const size_t size = text.size();
      text.resize(size + 32);
      text.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(text.data()), size, text.size()));
      node = text;
    } else {
      node = node.is_number() && !one_in(4) ? number() : any_value();
    }
  }

 private:
  int below(size_t end) { return static_cast<int>(random_() % end); }
  bool one_in(int count) { return below(count) == 0; }
  template <typename T>
  T pick(const std::vector<T>& values) {
    return values[below(values.size())];
  }

  void collect(Json& node) {
    nodes_.push_back(&node);
    if (!node.is_structured()) return;
    for (Json& child : node) collect(child);
  }

  std::string word() {
    static const std::vector<std::string> words = [] {
      std::ifstream file(variable("FUZZ_WORDS"));
      std::vector<std::string> all{""};
      for (std::string next; file >> std::quoted(next);) all.push_back(next);
      return all;
    }();
    return pick(words);
  }

  Json number() {
    if (one_in(2)) return below(one_in(2) ? 9 : 300) - 1;
    if (one_in(2)) return (uint64_t{1} << below(one_in(2) ? 12 : 64)) + below(3) - 1;
    return pick<double>({0.5, -0.0, 1e-45, 1e-7, 0.999999, 1.5, 3e38, 1e300, -1e10});
  }

  Json any_value() {
    if (one_in(3)) return number();
    if (one_in(3)) return word();
    if (one_in(3)) return *pick(nodes_);
    return pick<Json>({nullptr, true, false, Json::array(), Json::object()});
  }

  std::minstd_rand random_;
  std::vector<Json*> nodes_;
};

}  // namespace

extern "C" [[gnu::visibility("default")]] int LLVMFuzzerTestOneInput(const uint8_t* data,
                                                                     size_t size) {
  static const auto target = warploom::fuzz::targets().at(variable("FUZZ_TARGET"));
  target({reinterpret_cast<const char*>(data), size});
  return 0;
}

// Mostly changes the JSON object that the input ends with, if it does.
extern "C" [[gnu::visibility("default")]] size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size,
                                                                         size_t max_size,
                                                                         unsigned seed) {
  uint8_t* start = std::find(data, data + size, '{');
  Json json = Json::parse(start, data + size, nullptr, /*allow_exceptions=*/false);
  if (json.is_object() && seed % 8 != 0) {
    JsonMutator(seed / 8).mutate(json);
    const std::string text = json.dump(-1, ' ', false, Json::error_handler_t::replace);
    if (start - data + text.size() <= max_size) return std::ranges::copy(text, start).out - data;
  }
  return LLVMFuzzerMutate(data, size, max_size);
}
// NOLINTEND(readability-identifier-naming)
