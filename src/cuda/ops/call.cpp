#include "cuda/ops/call.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "cuda/gpu.h"

namespace warploom::cuda::ops {
namespace {

constexpr int kRowAlignment = 16;  // In bytes.

struct ElementInfo {
  const char* name;
  uint8_t code;  // DLPack's.
  uint8_t bits;
};

// By Element.
constexpr std::array<ElementInfo, 6> kElements{{{"float32", 2, 32},
                                                {"float16", 2, 16},
                                                {"bfloat16", 4, 16},
                                                {"float8_e4m3fn", 10, 8},
                                                {"int32", 0, 32},
                                                {"int64", 0, 64}}};

const ElementInfo& info_of(Element element) { return kElements.at(static_cast<size_t>(element)); }

bool holds(const OpArgument& argument, const ElementInfo& info) {
  return argument.type_code == info.code && argument.type_bits == info.bits;
}

std::string type_of(const OpArgument& argument) {
  if (argument.rank == OpArgument::kNumber) return "a number";
  for (const ElementInfo& info : kElements) {
    if (holds(argument, info)) return info.name;
  }
  return fmt::format("a type of {} bits", argument.type_bits);
}

// The stride of dimensions [first, end) as one, or none if they are unevenly spaced. Dimensions of
// one element have no stride to speak of, and if all are such, it is `otherwise`.
std::optional<int64_t> joint_stride(const Tensor& tensor, size_t first, size_t end,
                                    int64_t otherwise) {
  int64_t stride = otherwise;
  int64_t count = 1;
  for (size_t i = end; i-- > first;) {
    if (tensor.shape[i] == 1) continue;
    if (count == 1) stride = tensor.strides[i];
    if (tensor.strides[i] != stride * count) return std::nullopt;
    count *= tensor.shape[i];
  }
  return stride;
}

int64_t count_of(std::span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count = std::min<int64_t>(count * size, kMaxRows + 1);
  return count;
}

}  // namespace

DType dtype_of(Element element) { return static_cast<DType>(element); }

Matrix Tensor::matrix(int inner) const {
  const size_t outer = shape.size() - inner;
  const int64_t rows = count_of(std::span(shape).first(outer));
  const int64_t cols = count_of(std::span(shape).subspan(outer));
  if (std::max(rows, cols) > kMaxRows) {
    throw InputError("{} of shape {} is too large: it may have {} rows, and as many values in each",
                     name, shape, kMaxRows);
  }
  Matrix matrix{data, dtype_of(element), static_cast<int>(rows), static_cast<int>(cols),
                static_cast<int>(cols)};
  if (rows * cols == 0) return matrix;
  const int per_alignment = kRowAlignment * 8 / info_of(element).bits;
  const int64_t stride =
      joint_stride(*this, 0, outer, round_up(matrix.cols, per_alignment)).value_or(0);
  if (joint_stride(*this, outer, shape.size(), 1) != 1 || stride < cols ||
      stride % per_alignment != 0 || stride > std::numeric_limits<int>::max()) {
    throw InputError(
        "{} has strides {}; its rows of {} values must be contiguous, and evenly spaced by a "
        "multiple of {}",
        name, strides, cols, per_alignment);
  }
  if (reinterpret_cast<uintptr_t>(data) % kRowAlignment != 0) {
    throw InputError("{} must start at a multiple of {} bytes; clone it", name, kRowAlignment);
  }
  matrix.stride = static_cast<int>(stride);
  return matrix;
}

Matrix Tensor::dense_matrix(int inner) const {
  const Matrix whole = matrix(inner);
  if (whole.stride != whole.cols) {
    throw InputError("{} has strides {}; it must be contiguous", name, strides);
  }
  return whole;
}

const OpArgument* Call::find(std::string_view name) const {
  for (const OpArgument& argument : arguments()) {
    if (argument.name == name) return &argument;
  }
  return nullptr;
}

const OpArgument& Call::get(std::string_view name) const {
  if (const OpArgument* argument = find(name)) return *argument;
  throw InputError("{} is missing", name);
}

bool Call::has_shape(std::string_view name, const std::vector<int64_t>& shape) const {
  const OpArgument& argument = get(name);
  return argument.rank == std::ssize(shape) &&
         std::equal(shape.begin(), shape.end(), argument.shape);
}

bool Call::is(std::string_view name, Element element) const {
  return holds(get(name), info_of(element));
}

Tensor Call::tensor(std::string_view name, const Elements& elements, const Dimensions& dimensions) {
  const OpArgument& argument = get(name);
  const auto element = std::ranges::find_if(elements, [&](Element each) { return is(name, each); });
  if (element == elements.end()) {
    std::vector<std::string_view> names;
    for (const Element each : elements) names.emplace_back(info_of(each).name);
    throw InputError("{} must be a tensor of {}, not {}", name, fmt::join(names, " or "),
                     type_of(argument));
  }
  Tensor tensor{name,
                argument.data,
                *element,
                {argument.shape, argument.shape + argument.rank},
                {argument.strides, argument.strides + argument.rank}};
  match(tensor, dimensions);
  return tensor;
}

std::optional<Tensor> Call::optional(std::string_view name, const Elements& elements,
                                     const Dimensions& dimensions) {
  if (!has(name)) return std::nullopt;
  return tensor(name, elements, dimensions);
}

void Call::match(const Tensor& tensor, const Dimensions& dimensions) {
  if (tensor.shape.size() != dimensions.size()) refuse_shape(tensor, dimensions);
  for (size_t i = 0; i < dimensions.size(); ++i) {
    if (tensor.shape[i] > kMaxRows) {
      throw InputError("{} of shape {} is too large: {} may be up to {}", tensor.name, tensor.shape,
                       dimensions[i], kMaxRows);
    }
    const Size own{static_cast<int>(tensor.shape[i]), tensor.name};
    if (sizes_.try_emplace(dimensions[i], own).first->second.size != own.size) {
      refuse_shape(tensor, dimensions);
    }
  }
}

void Call::refuse_shape(const Tensor& tensor, const Dimensions& dimensions) const {
  std::vector<std::string> wanted;
  for (const std::string_view dimension : dimensions) {
    wanted.emplace_back(dimension);
    const auto known = sizes_.find(dimension);
    if (known == sizes_.end() || known->second.tensor == tensor.name) continue;
    const std::string size = std::to_string(known->second.size);
    if (size != dimension) wanted.back() += " = " + size;
  }
  throw InputError("{} must have shape [{}], not {}", tensor.name, fmt::join(wanted, ", "),
                   tensor.shape);
}

double Call::number(std::string_view name, double least, double most) const {
  const OpArgument& argument = get(name);
  if (argument.rank != OpArgument::kNumber) {
    throw InputError("{} must be a number, not a tensor", name);
  }
  if (argument.number >= least && argument.number <= most) return argument.number;
  throw InputError("{} must be from {} to {}, not {}", name, least, most, argument.number);
}

int Call::integer(std::string_view name, int least, int most) const {
  const double value = number(name, least, most);
  if (value != std::floor(value)) throw InputError("{} must be an integer, not {}", name, value);
  return static_cast<int>(value);
}

Numbers Call::each(std::string_view name, const Elements& elements, std::string_view dimension,
                   double least, double most) {
  if (get(name).rank != OpArgument::kNumber) return tensor(name, elements, {dimension}).numbers();
  if (elements != kIntegers) return {.constant = number(name, least, most)};
  return {.constant = 1.0 * integer(name, static_cast<int>(least), static_cast<int>(most))};
}

void Call::set_size(std::string_view dimension, int64_t size) {
  sizes_[dimension] = {static_cast<int>(size), ""};
}

void Call::require(std::string_view dimension, bool holds, std::string_view wanted) const {
  if (holds) return;
  const auto& [size, tensor] = sizes_.at(dimension);
  throw InputError("{} has {} = {}, which must be {}", tensor, dimension, size, wanted);
}

void Call::require_multiple(std::string_view dimension, int multiple) const {
  require(dimension, size(dimension) > 0, "above 0");
  require(dimension, size(dimension) % multiple == 0, fmt::format("a multiple of {}", multiple));
}

void Call::require_from_one(std::string_view dimension, int most) const {
  require(dimension, size(dimension) >= 1 && size(dimension) <= most,
          fmt::format("from 1 to {}", most));
}

Matrix Call::result(std::string_view name, const Elements& elements, const Dimensions& dimensions,
                    int inner) {
  if (has(name)) {
    const Matrix given = tensor(name, elements, dimensions).matrix(inner);
    stream();
    return given;
  }
  Tensor made{name, nullptr, elements.front(), {}, std::vector<int64_t>(dimensions.size(), 1)};
  for (const std::string_view dimension : dimensions) made.shape.push_back(size(dimension));
  for (size_t i = dimensions.size() - 1; i > 0; --i) {
    made.strides[i - 1] = made.strides[i] * made.shape[i];
  }
  Matrix matrix = made.matrix(inner);
  matrix.data = allocate(name, made.element, made.shape);
  return matrix;
}

void* Call::allocate(std::string_view name, Element element, const std::vector<int64_t>& shape) {
  stream();
  void* data = call_.allocate(call_.context, std::string(name).c_str(), info_of(element).name,
                              shape.data(), static_cast<int32_t>(shape.size()));
  if (data == nullptr && count_of(shape) > 0) throw Error("no memory was given for {}", shape);
  return data;
}

Stream& Call::stream() {
  if (stream_) return *stream_;
  const OpArgument* first = nullptr;
  for (const OpArgument& argument : arguments()) {
    if (argument.rank == OpArgument::kNumber) continue;
    if (argument.gpu == OpArgument::kNoGpu) throw InputError("{} is not on a GPU", argument.name);
    if (first == nullptr) first = &argument;
    if (argument.gpu == first->gpu) continue;
    throw InputError("{} is on cuda:{}, but {} is on cuda:{}", argument.name, argument.gpu,
                     first->name, first->gpu);
  }
  if (first == nullptr) throw Error("an operation has no tensor to tell its GPU by");
  Gpu::use(first->gpu);
  return stream_.emplace(static_cast<CUstream>(call_.stream));
}

}  // namespace warploom::cuda::ops
