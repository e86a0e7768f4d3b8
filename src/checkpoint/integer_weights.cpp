#include "checkpoint/integer_weights.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/excerpt.h"
#include "checkpoint/int4_layouts.h"
#include "checkpoint/integer_matrix.h"

namespace warploom {
namespace {

using Shape = std::vector<uint64_t>;

constexpr std::string_view kWeight = "weight";
constexpr const char* kAgain = "download or quantize the model again";

// "model.norm." of "model.norm.weight"
std::string module_of(const TensorSpec& tensor) {
  return tensor.name.substr(0, tensor.name.size() - kWeight.size());
}

uint64_t words_of(int values, int in_a_word = 8) { return ceil_div(values, in_a_word); }

template <typename T>
std::vector<T> values_of(const StoredTensor& stored) {
  std::vector<T> values(stored.bytes.size() / sizeof(T));
  std::memcpy(values.data(), stored.bytes.data(), stored.bytes.size());
  return values;
}

std::vector<float> floats_of(const StoredTensor& stored) {
  const DType dtype = stored.dtype.value();
  std::vector<float> values(stored.bytes.size() / size_of(dtype));
  convert(stored.bytes.data(), dtype, values.data(), DType::kFloat32, values.size());
  stored.release(stored.bytes);
  return values;
}

// One module's tensors, each checked as it is taken.
class IntegerModule {
 public:
  IntegerModule(const TensorSpec& tensor, const FindTensor& find, const PackingRules& rules)
      : prefix_(module_of(tensor)),
        find_(find),
        rules_(rules),
        rows_(tensor.rows),
        cols_(tensor.cols) {
    const StoredTensor* packed = find_(prefix_ + "weight_packed");
    if (has("qweight")) {
      source = read_qweight();
    } else if (packed != nullptr && packed->shape != Shape{rows(), words_of(cols_, 4)}) {
      source = read_packed_int4();
    } else {
      source = read_int8(packed != nullptr);
    }
  }

  void check_scales() const {
    const std::vector<float> values = floats_of(get(scales_));
    const auto bad = std::ranges::find_if(values, [](float it) { return !std::isfinite(it); });
    if (bad == values.end()) return;
    refuse(scales_, fmt::format("has {} at index {}, but a scale must be finite", *bad,
                                bad - values.begin()));
  }

  void take_zero_bias() {
    const StoredTensor* bias = find_(prefix_ + "bias");
    if (bias == nullptr || !bias->dtype) return;
    const auto is_zero = [](float value) { return value == 0; };
    if (std::ranges::all_of(floats_of(*bias), is_zero)) parts.push_back(bias);
  }

  MatrixSource source;
  std::vector<const StoredTensor*> parts;

 private:
  uint64_t rows() const { return rows_; }
  uint64_t cols() const { return cols_; }
  bool has(const char* name) const { return find_(prefix_ + name) != nullptr; }

  const StoredTensor& get(const char* name) const {
    if (const StoredTensor* stored = find_(prefix_ + name)) return *stored;
    throw InputError("{}: {}weight is stored as integers, but the weights lack {}{}; {}",
                     parts.front()->path.string(), prefix_, prefix_, name, kAgain);
  }

  [[noreturn]] void refuse(const char* name, std::string_view problem,
                           std::string_view remedy = kAgain) const {
    throw InputError("{}: {}{} {}; {}", get(name).path.string(), prefix_, name, problem, remedy);
  }

  const StoredTensor& take(const char* name, std::string_view dtype, const Shape& shape) {
    const StoredTensor& stored = get(name);
    if (stored.dtype_name != dtype || stored.shape != shape) {
      refuse(name,
             fmt::format("is {} [{}], but a weight of [{}, {}] calls for {} [{}]",
                         excerpt(stored.dtype_name), fmt::join(stored.shape, ", "), rows_, cols_,
                         dtype, fmt::join(shape, ", ")),
             "check that config.json and the weights come from the same model");
    }
    size_t bytes = dtype == "I8" ? 1 : dtype == "I32" ? 4 : 8;
    for (const uint64_t size : shape) bytes *= size;
    if (stored.bytes.size() != bytes) {
      refuse(name, fmt::format("has {} bytes in place of {}", stored.bytes.size(), bytes));
    }
    parts.push_back(&stored);
    return stored;
  }

  const StoredTensor& take_scales(const char* name) {
    const StoredTensor& stored = get(name);
    if (!stored.dtype || stored.dtype == DType::kFloat8) {
      refuse(name, fmt::format("is stored as {}", excerpt(stored.dtype_name)),
             "use a version of the model whose scales are F16, BF16 or F32");
    }
    scales_ = name;
    parts.push_back(&stored);
    return stored;
  }

  // Modules may differ in their groups, so the scales decide.
  void take_groups(const char* name, size_t groups_axis, StoredInt4& stored) {
    stored.scales = take_scales(name);
    const Shape& shape = stored.scales.shape;
    const uint64_t groups =
        shape.size() == 2 && shape[1 - groups_axis] == rows() ? shape[groups_axis] : 0;
    if (groups == 1) {
      stored.group = round_up(cols_, kInt4Unit);
    } else if (rules_.group > 0 && groups == words_of(cols_, rules_.group)) {
      stored.group = rules_.group;
    } else if (groups > 0 && cols() % groups == 0) {
      stored.group = static_cast<int>(cols() / groups);
    }
    if (stored.group > 0 && stored.group % kInt4Unit == 0) return;
    refuse(name,
           fmt::format("has shape [{}], which does not divide a weight of [{}, {}] into groups of "
                       "a multiple of {} inputs",
                       fmt::join(shape, ", "), rows_, cols_, kInt4Unit),
           "use a version of the model that has such groups");
  }

  // Empty if the groups are in order. compressed-tensors writes -1 throughout for that.
  std::vector<int32_t> take_indices(const char* name, const Int4Form& form) {
    if (!has(name)) return {};
    std::vector<int32_t> groups = values_of<int32_t>(take(name, "I32", {cols()}));
    if (std::ranges::count(groups, -1) == cols_) return {};
    bool in_order = true;
    for (int col = 0; col < cols_; ++col) {
      if (groups[col] < 0 || groups[col] >= form.groups()) {
        refuse(name, fmt::format("puts input {} in group {}, but there are {} groups", col,
                                 groups[col], form.groups()));
      }
      in_order = in_order && groups[col] == col / form.group;
    }
    if (in_order) groups.clear();
    return groups;
  }

  MatrixSource finish(StoredInt4 stored, const char* indices) {
    const Int4Source plain = int4_as_stored(std::move(stored));
    const std::vector<int32_t> groups = take_indices(indices, plain.form);
    if (groups.empty() && plain.form.places == cols_) return int4_matrix(rows_, cols_, plain);
    std::vector<Int4Column> columns = int4_columns(plain, cols_);
    for (size_t col = 0; col < groups.size(); ++col) columns[col].group = groups[col];
    return int4_matrix(rows_, cols_, int4_of_columns(plain, columns));
  }

  MatrixSource read_qweight() {
    const Shape& shape = get("qweight").shape;
    const bool awq = !shape.empty() && shape.front() == cols();
    StoredInt4 stored{awq ? Int4Layout::kAwq : Int4Layout::kGptq, rows_, cols_};
    stored.codes = take("qweight", "I32",
                        awq ? Shape{cols(), words_of(rows_)} : Shape{words_of(cols_), rows()});
    take_groups("scales", 0, stored);
    stored.zeros = take("qzeros", "I32", {stored.scales.shape[0], words_of(rows_)});
    stored.zero_offset = !awq && rules_.zeros_less_one ? 1 : 0;
    return finish(std::move(stored), "g_idx");
  }

  void take_shape() {
    constexpr const char* kName = "weight_shape";
    if (!has(kName)) return;
    const bool narrow = get(kName).dtype_name == "I32";
    const StoredTensor& stored = take(kName, narrow ? "I32" : "I64", {2});
    if (narrow ? values_of<int32_t>(stored) == std::vector{rows_, cols_}
               : values_of<uint64_t>(stored) == Shape{rows(), cols()}) {
      return;
    }
    refuse(kName, fmt::format("is not [{}, {}], which config.json calls for", rows_, cols_));
  }

  MatrixSource read_packed_int4() {
    StoredInt4 stored{Int4Layout::kCompressedTensors, rows_, cols_};
    stored.codes = take("weight_packed", "I32", {rows(), words_of(cols_)});
    take_shape();
    take_groups("weight_scale", 1, stored);
    if (has(kZeros)) {
      const uint64_t groups = stored.scales.shape[1];
      stored.zeros = get(kZeros).dtype_name == "I8"
                         ? take(kZeros, "I8", {rows(), groups})
                         : take(kZeros, "I32", {words_of(rows_), groups});
    }
    return finish(std::move(stored), "weight_g_idx");
  }

  MatrixSource read_int8(bool packed) {
    const StoredTensor& codes = packed ? take("weight_packed", "I32", {rows(), words_of(cols_, 4)})
                                       : take("weight", "I8", {rows(), cols()});
    take_shape();
    const StoredTensor& scales = take_scales("weight_scale");
    const bool lone = scales.bytes.size() == size_of(scales.dtype.value());
    if (!lone && scales.shape != Shape{rows()} && scales.shape != Shape{rows(), 1}) {
      refuse("weight_scale", fmt::format("has shape [{}]", fmt::join(scales.shape, ", ")),
             "use a version of the model whose INT8 weights have one scale, or one for each row");
    }
    if (has(kZeros)) {
      const auto is_zero = [](std::byte byte) { return byte == std::byte{0}; };
      if (!std::ranges::all_of(parts.emplace_back(&get(kZeros))->bytes, is_zero)) {
        refuse(kZeros, "is not zero", "use a version of the model with symmetric INT8 weights");
      }
    }
    const size_t stride = codes.bytes.size() / rows();
    const std::byte offset{static_cast<uint8_t>(packed ? 0x80 : 0)};
    const size_t width = cols_;
    return int8_matrix(rows_, cols_, [=](int first, int count, int8_t* out, float* out_scales) {
      const auto bytes = codes.bytes.subspan(first * stride, count * stride);
      const DType dtype = *scales.dtype;
      for (int row = 0; row < count; ++row) {
        std::ranges::transform(bytes.subspan(row * stride, width), out + row * width,
                               [offset](std::byte it) { return static_cast<int8_t>(it ^ offset); });
        convert(&scales.bytes[lone ? 0 : size_of(dtype) * (first + row)], dtype, out_scales + row,
                DType::kFloat32, 1);
      }
      codes.release(bytes);
    });
  }

  static constexpr const char* kZeros = "weight_zero_point";

  std::string prefix_;
  const FindTensor& find_;
  const PackingRules& rules_;
  int rows_;
  int cols_;
  const char* scales_ = nullptr;  // Their name.
};

}  // namespace

const StoredTensor* integer_codes(const TensorSpec& tensor, const FindTensor& find) {
  // AWQ and GPTQ pack GPT-2's transposed weights like any others.
  const bool upright = tensor.kind == TensorSpec::Kind::kMatrix;
  if (!upright && tensor.kind != TensorSpec::Kind::kTransposed) return nullptr;
  if (tensor.part || !tensor.name.ends_with(kWeight)) return nullptr;
  if (const StoredTensor* stored = find(tensor.name)) {
    return upright && stored->dtype_name == "I8" ? stored : nullptr;
  }
  if (const StoredTensor* stored = find(module_of(tensor) + "qweight")) return stored;
  return upright ? find(tensor.name + "_packed") : nullptr;
}

MatrixSource stored_integer_matrix(const TensorSpec& tensor, const FindTensor& find,
                                   const PackingRules& rules) {
  return IntegerModule(tensor, find, rules).source;
}

std::vector<const StoredTensor*> integer_parts(const TensorSpec& tensor, const FindTensor& find,
                                               const PackingRules& rules) {
  IntegerModule module(tensor, find, rules);
  module.check_scales();
  module.take_zero_bias();
  return module.parts;
}

}  // namespace warploom
