// Sleep, weight updates and adapters.
#include "capi/boundary.h"
#include "capi/handle.h"

using namespace warploom;        // NOLINT(google-build-using-namespace)
using namespace warploom::capi;  // NOLINT(google-build-using-namespace)

namespace {

Engine& engine_of(warploom_engine* engine) { return non_null(engine, "engine")->model().engine(); }

int32_t bit_of(MemoryTag tag) {
  return tag == MemoryTag::kWeights ? WARPLOOM_MEMORY_WEIGHTS : WARPLOOM_MEMORY_KV_CACHE;
}

MemoryTags read_tags(int32_t bits) {
  if (bits < 1 || bits > WARPLOOM_MEMORY_ALL) {
    throw FieldError("tags", "tags is {}; make it of WARPLOOM_MEMORY values", bits);
  }
  MemoryTags tags;
  for (const MemoryTag tag : kMemoryTags) {
    if ((bits & bit_of(tag)) != 0) tags.insert(tag);
  }
  return tags;
}

WeightUpdate read_update(const warploom_update& given) {
  WeightUpdate update{.more_follow = given.more_follow, .cancels = given.cancel};
  if (given.version != nullptr) update.version = given.version;
  if (given.folder != nullptr) update.source = std::filesystem::path(given.folder);
  if (given.tensors == nullptr && given.tensor_count == 0) return update;
  if (given.folder != nullptr) throw FieldError("folder", "give a folder or tensors, not both");
  auto& tensors = update.source.emplace<std::vector<WeightTensor>>();
  for (const warploom_tensor& tensor : array_of(given.tensors, given.tensor_count, "tensors")) {
    const auto shape = array_of(tensor.shape, tensor.dimensions, "shape");
    tensors.push_back({non_null(tensor.name, "name"),
                       non_null(tensor.dtype, "dtype"),
                       {shape.begin(), shape.end()},
                       tensor.data,
                       tensor.gpu < 0 ? std::nullopt : std::optional(tensor.gpu)});
  }
  return update;
}

}  // namespace

warploom_error* warploom_engine_sleep(warploom_engine* engine, int32_t level, int32_t tags,
                                      bool cancel) {
  return guard([&] { engine_of(engine).sleep({level, read_tags(tags), cancel}); });
}

warploom_error* warploom_engine_wake(warploom_engine* engine, int32_t tags) {
  return guard([&] { engine_of(engine).wake(read_tags(tags)); });
}

warploom_error* warploom_engine_get_sleeping(warploom_engine* engine, int32_t* tags) {
  return guard([&] {
    *non_null(tags, "tags") = 0;
    for (const MemoryTag tag : engine_of(engine).sleeping()) *tags |= bit_of(tag);
  });
}

warploom_error* warploom_engine_update_weights(warploom_engine* engine,
                                               const warploom_update* update) {
  return guard([&] {
    engine_of(engine).update_weights(read_update(read_struct(update, warploom_update{}, "update")));
  });
}

warploom_error* warploom_engine_reset_prefix_cache(warploom_engine* engine) {
  return guard([&] { engine_of(engine).reset_prefix_cache(); });
}

warploom_error* warploom_engine_load_adapter(warploom_engine* engine, const char* name,
                                             const char* folder) {
  return guard([&] {
    engine_of(engine).load_adapter({non_null(name, "name"), non_null(folder, "folder")});
  });
}

warploom_error* warploom_engine_unload_adapter(warploom_engine* engine, const char* name) {
  return guard([&] { engine_of(engine).unload_adapter(non_null(name, "name")); });
}
