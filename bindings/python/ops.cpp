#include "ops.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <exception>

#include "cuda/ops/abi.h"
#include "errors.h"

namespace nb = nanobind;

namespace {

using Allocate = nb::typed<nb::callable, uintptr_t(std::string, std::string, std::vector<int64_t>)>;

// An exception of Python's cannot pass through the library, so it waits here.
struct Allocator {
  const Allocate& allocate;
  std::exception_ptr failure;

  static void* call(void* context, const char* name, const char* dtype, const int64_t* shape,
                    int32_t rank) {
    Allocator& self = *static_cast<Allocator*>(context);
    try {
      const nb::object address = self.allocate(name, dtype, std::vector(shape, shape + rank));
      return reinterpret_cast<void*>(nb::cast<uintptr_t>(address));
    } catch (...) {
      self.failure = std::current_exception();
      return nullptr;
    }
  }
};

// `values` holds numbers and DLPack capsules.
void op(const std::string& name, const std::map<std::string, nb::object>& values, uintptr_t stream,
        const Allocate& allocate) {
  std::vector<nb::ndarray<nb::ro>> tensors;
  std::vector<warploom::OpArgument> arguments;
  for (const auto& [key, value] : values) {
    warploom::OpArgument& argument = arguments.emplace_back(warploom::OpArgument{key.c_str()});
    if (nb::try_cast(value, argument.number)) continue;
    const auto& tensor = tensors.emplace_back(nb::cast<nb::ndarray<nb::ro>>(value));
    argument.rank = static_cast<int32_t>(tensor.ndim());
    argument.data = const_cast<void*>(tensor.data());
    argument.shape = tensor.shape_ptr();
    argument.strides = tensor.stride_ptr();
    argument.type_code = tensor.dtype().code;
    argument.type_bits = tensor.dtype().bits;
    if (tensor.device_type() == nb::device::cuda::value) argument.gpu = tensor.device_id();
  }
  Allocator allocator{allocate};
  const warploom::OpCall call{name.c_str(),     arguments.data(),
                              arguments.size(), reinterpret_cast<void*>(stream),
                              Allocator::call,  &allocator};
  const Owned<warploom_error, warploom_error_free> error{warploom_private_op(&call)};
  if (allocator.failure) std::rethrow_exception(allocator.failure);
  if (error) throw_error(error.get());
}

using Verb = warploom::RegionCall::Verb;

void region(Verb verb, int32_t number, bool keeps_contents) {
  const warploom::RegionCall call{verb, number, keeps_contents};
  check(warploom_private_region(&call));
}

}  // namespace

void bind_ops(nb::module_& module) {
  module.def("op", op);
  nb::enum_<Verb>(module, "RegionVerb")
      .value("ENTER", Verb::kEnter)
      .value("LEAVE", Verb::kLeave)
      .value("PAUSE", Verb::kPause)
      .value("RESUME", Verb::kResume);
  module.def("region", region, nb::call_guard<nb::gil_scoped_release>());
}
