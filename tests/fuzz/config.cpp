// The input is a config.json. A model that is small enough must also answer.
#include <future>

#include "base/error.h"
#include "engine/engine.h"
#include "fuzz/targets.h"

namespace warploom::fuzz {

void config(std::string_view input) {
  constexpr size_t kMostParameters = 200'000;
  const std::filesystem::path folder = write_scratch("config/config.json", input).parent_path();
  std::promise<std::string> error;
  try {
    if (Model(folder, /*random_weights=*/true).info().parameters > kMostParameters) return;
    Engine engine({.folder = folder,
                   .random_weights = true,
                   .device = Device::kCpu,
                   .max_model_len = 8,
                   .max_num_seqs = 1,
                   .max_num_batched_tokens = 4,
                   .kv_cache_tokens = 64,
                   .threads = 1});
    engine.submit({.prompt = {0, 0, 0}, .max_tokens = 2}, [&](const Event& event) {
      if (event.finish) error.set_value(event.error);
    });
    const std::string failure = error.get_future().get();
    if (!failure.empty()) throw Error("a model that has loaded cannot run: {}", failure);
  } catch (const InputError&) {
    return;
  }
}

}  // namespace warploom::fuzz
