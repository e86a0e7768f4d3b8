// One call of an operation: its arguments, checked as they are read, and its memory.
//
// Dimensions have names. The first tensor with a name sets its size, and later ones must agree.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "backend/backend.h"
#include "cuda/kernels/ops.h"
#include "cuda/ops/abi.h"
#include "cuda/stream.h"

namespace warploom::cuda::ops {

using Elements = std::vector<Element>;
using Dimensions = std::vector<std::string_view>;

inline const Elements kHalves{Element::kBFloat16, Element::kFloat16};
inline const Elements kHalvesOrCodes{Element::kBFloat16, Element::kFloat16, Element::kFloat8};
inline const Elements kFloats{Element::kBFloat16, Element::kFloat16, Element::kFloat32};
inline const Elements kIntegers{Element::kInt32, Element::kInt64};

// Of a tensor's rows, which keeps every index of the kernels within 32 bits.
inline constexpr int kMaxRows = 1 << 23;

DType dtype_of(Element element);  // Not of an integer.

struct Tensor {
  std::string_view name;
  void* data;
  Element element;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;

  Numbers numbers() const { return {data, strides.back(), element}; }  // Along the last dimension.

  // With the last `inner` dimensions as its columns. Throws InputError unless every row is dense
  // and starts at a multiple of 16 bytes, and the rows are evenly spaced.
  Matrix matrix(int inner = 1) const;
  Matrix dense_matrix(int inner = 1) const;  // Also without gaps between the rows.
};

class Call {
 public:
  explicit Call(const OpCall& call) : call_(call) {}

  bool has(std::string_view name) const { return find(name) != nullptr; }
  bool has_shape(std::string_view name, const std::vector<int64_t>& shape) const;
  bool is(std::string_view name, Element element) const;

  Tensor tensor(std::string_view name, const Elements& elements, const Dimensions& dimensions);
  std::optional<Tensor> optional(std::string_view name, const Elements& elements,
                                 const Dimensions& dimensions);
  double number(std::string_view name, double least, double most) const;
  int integer(std::string_view name, int least, int most) const;
  // A tensor of one dimension, or one number in that range for all of it.
  Numbers each(std::string_view name, const Elements& elements, std::string_view dimension,
               double least, double most);

  int size(std::string_view dimension) const { return sizes_.at(dimension).size; }
  void set_size(std::string_view dimension, int64_t size);
  // Throws InputError unless the dimension's size is as `wanted` says.
  void require(std::string_view dimension, bool holds, std::string_view wanted) const;
  void require_multiple(std::string_view dimension, int multiple) const;  // Above 0.
  void require_from_one(std::string_view dimension, int most) const;

  // From here on, every tensor must be on one GPU. So these come after all other checks.

  // The argument of that name if there is one, or else a new tensor of the first of `elements`.
  Matrix result(std::string_view name, const Elements& elements, const Dimensions& dimensions,
                int inner = 1);
  void* allocate(std::string_view name, Element element, const std::vector<int64_t>& shape);
  template <typename T>
  T* scratch(size_t count) {
    const auto words = static_cast<int64_t>(ceil_div(sizeof(T) * count, sizeof(int32_t)));
    return static_cast<T*>(allocate("", Element::kInt32, {words}));
  }
  Stream& stream();

 private:
  struct Size {
    int size;
    std::string_view tensor;  // That set it.
  };

  std::span<const OpArgument> arguments() const { return {call_.arguments, call_.count}; }
  const OpArgument* find(std::string_view name) const;
  const OpArgument& get(std::string_view name) const;
  void match(const Tensor& tensor, const Dimensions& dimensions);
  [[noreturn]] void refuse_shape(const Tensor& tensor, const Dimensions& dimensions) const;

  const OpCall& call_;
  std::map<std::string_view, Size> sizes_;
  std::optional<Stream> stream_;
};

}  // namespace warploom::cuda::ops
