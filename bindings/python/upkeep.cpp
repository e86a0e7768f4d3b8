#include "upkeep.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <map>

namespace nb = nanobind;

namespace {

using Array = nb::ndarray<nb::ro, nb::c_contig>;
using NamedTensors = std::vector<std::pair<std::string, nb::object>>;
using Text = std::optional<std::string>;

// From DLPack's code and bits to safetensors' name.
const char* dtype_of(const std::string& name, const Array& array) {
  static const std::map<std::pair<int, int>, const char*> names{
      {{1, 8}, "U8"}, {{2, 16}, "F16"}, {{2, 32}, "F32"}, {{4, 16}, "BF16"}, {{10, 8}, "F8_E4M3"}};
  const auto found = names.find({array.dtype().code, array.dtype().bits});
  if (found != names.end()) return found->second;
  throw std::invalid_argument(name + " must be bfloat16, float16, float32, float8_e4m3fn or uint8");
}

int32_t gpu_of(const std::string& name, const Array& array) {
  const int device = array.device_type();
  if (device == nb::device::cuda::value) return array.device_id();
  if (device == nb::device::cpu::value || device == nb::device::cuda_host::value) return -1;
  throw std::invalid_argument(name + " must be on the CPU or a CUDA device");
}

void update_weights(const Upkeep& self, const Text& folder,
                    const std::optional<NamedTensors>& given, const Text& version, bool more_follow,
                    bool cancel) {
  const size_t count = given ? given->size() : 0;
  std::vector<Array> arrays(count);
  std::vector<warploom_tensor> tensors(count + 1);  // Its address tells none from a reload.
  for (size_t i = 0; given && i < count; ++i) {
    const auto& [name, object] = (*given)[i];
    Array& array = arrays[i];
    if (!nb::try_cast(object, array)) {
      throw nb::type_error((name + " must be a tensor that supports DLPack").c_str());
    }
    tensors[i] = {c_string(name, "a tensor's name"),
                  dtype_of(name, array),
                  reinterpret_cast<const uint64_t*>(array.shape_ptr()),
                  array.ndim(),
                  array.data(),
                  gpu_of(name, array)};
  }
  const warploom_update update{sizeof(warploom_update),
                               c_string(folder, "the folder"),
                               given ? tensors.data() : nullptr,
                               count,
                               c_string(version, "version"),
                               more_follow,
                               cancel};
  const nb::gil_scoped_release released;
  check(warploom_engine_update_weights(self.engine.get(), &update));
}

void go_to_sleep(const Upkeep& self, int32_t level, int32_t tags, bool cancel) {
  check(warploom_engine_sleep(self.engine.get(), level, tags, cancel));
}

void wake(const Upkeep& self, int32_t tags) {
  check(warploom_engine_wake(self.engine.get(), tags));
}

int32_t sleeping(const Upkeep& self) {
  int32_t tags = 0;
  check(warploom_engine_get_sleeping(self.engine.get(), &tags));
  return tags;
}

void reset_prefix_cache(const Upkeep& self) {
  check(warploom_engine_reset_prefix_cache(self.engine.get()));
}

void load_adapter(const Upkeep& self, const std::string& name, const std::string& folder) {
  check(warploom_engine_load_adapter(self.engine.get(), c_string(name, "name"),
                                     c_string(folder, "folder")));
}

void unload_adapter(const Upkeep& self, const std::string& name) {
  check(warploom_engine_unload_adapter(self.engine.get(), c_string(name, "name")));
}

}  // namespace

void bind_upkeep(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  nb::class_<Upkeep>(module, "Upkeep")
      .def("sleep", go_to_sleep, without_gil)
      .def("wake", wake, without_gil)
      .def("sleeping", sleeping, without_gil)
      .def("update_weights", update_weights, nb::arg("folder").none(), nb::arg("tensors").none(),
           nb::arg("version").none(), nb::arg("more_follow"), nb::arg("cancel"))
      .def("reset_prefix_cache", reset_prefix_cache, without_gil)
      .def("load_adapter", load_adapter, without_gil)
      .def("unload_adapter", unload_adapter, without_gil);
  module.attr("MEMORY_WEIGHTS") = int{WARPLOOM_MEMORY_WEIGHTS};
  module.attr("MEMORY_KV_CACHE") = int{WARPLOOM_MEMORY_KV_CACHE};
}
