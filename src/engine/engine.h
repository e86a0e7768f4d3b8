#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/experts.h"
#include "backend/parallel.h"
#include "base/dtype.h"
#include "comm/launch.h"
#include "engine/upkeep.h"
#include "models/model.h"
#include "scheduler/request.h"
#include "scheduler/stats.h"

namespace warploom {

struct Caches;

enum class Device { kAuto, kCpu, kCuda };

enum class Speculation { kNone, kNgram, kDraft, kEagle3, kMtp };

// What is absent is chosen for the model and the device.
struct EngineOptions {
  std::filesystem::path folder;
  bool random_weights = false;
  Device device = Device::kAuto;
  std::optional<DType> dtype;
  Quantization quantization = Quantization::kNone;  // Weights stored in FP8 need none to stay so.
  bool float8_cache = false;
  std::optional<int> max_model_len;
  std::optional<int> max_num_seqs;
  int least_num_seqs = 1;  // Raises the default of max_num_seqs.
  std::optional<int> max_num_batched_tokens;
  std::optional<int64_t> kv_cache_tokens;
  std::optional<int> threads;
  double gpu_memory_utilization = 0.95;
  bool enable_prefix_caching = true;
  Speculation speculate = Speculation::kNone;
  std::filesystem::path speculative_model;  // A draft model, or an EAGLE-3 head.
  std::optional<int> num_speculative_tokens;
  std::optional<double> host_cache_gb;  // For all replicas together.
  bool enable_sleep_mode = false;
  std::optional<double> idle_sleep;  // Seconds without a request until it sleeps by itself.
  bool enable_lora = false;
  std::optional<int> max_loras;  // In one step.
  std::optional<int> max_lora_rank;
  std::vector<NamedAdapter> lora_modules;
  // The sizes above are for each replica, and the threads for each rank.
  Parallelism parallelism;
  std::vector<int> devices;  // The GPU of each of this process's ranks. By default, one each.
  int overlap_min_tokens = kOverlapRows;
  Launch launch;  // With several processes, the first has the engine and the others follow it.
  Handover handover = Handover::kNone;
  bool gives_early = false;  // Pages are claimed while they are still being computed.
  // May change the end tokens of the configs. Called once the weights have loaded.
  std::function<void(std::vector<TokenId>&)> correct_end_tokens;

  bool can_sleep() const { return enable_sleep_mode || idle_sleep; }
  bool wants_adapters() const {
    return enable_lora || max_loras || max_lora_rank || !lora_modules.empty();
  }
};

// What the options came to. Sequences and cache are summed over the replicas.
struct EngineInfo {
  ModelInfo model;
  std::string device;
  DType dtype = DType::kBFloat16;
  Quantization quantization = Quantization::kNone;  // Of the layers' weights, asked for or stored.
  DType cache_dtype = DType::kBFloat16;
  int max_model_len = 0;
  int max_num_seqs = 0;
  int max_num_batched_tokens = 0;
  int64_t kv_cache_tokens = 0;
  std::vector<TokenId> end_tokens;  // Each once, and inside the vocabulary.
  AdapterLimits adapters;
};

struct EngineStats : SchedulerStats {
  ExpertLoad experts;  // Zero for a dense model.
};

// Called on the engine's thread, so it only hands the event on. It may call submit and cancel.
using EventSink = std::function<void(Event)>;

// Token ids in, token ids out, on a thread of its own. Any thread may call any method.
class Engine {
 public:
  // Loads the model. Throws InputError for a bad checkpoint or option, or if it does not fit.
  explicit Engine(const EngineOptions& options);
  ~Engine();  // Cancels what is unfinished.
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  const EngineInfo& info() const;
  EngineStats stats() const;
  std::optional<std::string> failure() const;  // Why the engine stopped, if it did.
  // Why it refuses requests until an update succeeds, if one has failed midway.
  std::optional<std::string> damage() const;
  // For how long the engine has had work without finishing a step. Zero while it has none.
  std::chrono::steady_clock::duration stalled_for() const;

  struct Submission {
    Request request;
    EventSink sink;
  };

  // Queues all of them before the same step, or throws and queues none: FieldError for a bad
  // request, UnavailableError while it is asleep or lacks weights, Error if it has stopped. Each
  // sink then gets exactly one final event.
  std::vector<RequestId> submit(std::vector<Submission> submissions);
  RequestId submit(Request request, EventSink sink);

  // Takes effect before the next step is planned, wherever the request is, and frees its pages.
  // Harmless for a request that has finished.
  void cancel(RequestId id);

  // Upkeep. Each takes its turn among the requests and returns when it is done, so no sink may call
  // it. After an InputError nothing has changed.
  void sleep(const Sleep& sleep);
  void wake(const MemoryTags& tags);  // Throws UnavailableError if memory is short.
  std::string update_weights(const WeightUpdate& update);  // Returns the version.
  void reset_prefix_cache();                               // Waits for the requests before it.
  void load_adapter(const NamedAdapter& adapter);
  void unload_adapter(const std::string& name);  // Requests that came before keep it.

  MemoryTags sleeping() const;
  std::optional<WeightUpdate> last_update() const;  // Of the last folder, with the version.
  std::vector<NamedAdapter> adapters() const;
  bool has_adapter(const std::string& name) const;

  // Only with EngineOptions::handover: for the one thread that borrows pages.
  Caches& cache();
  void end_loan(const LoanEnd& end);
  // For how long a replica has had requests of which none can run until a loan ends, and none has.
  std::chrono::steady_clock::duration stuck_for() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

// Runs a later process's ranks until the first one's engine is destroyed. `find` gives the options
// with their folders, and is called once the first process has found its own.
void follow_engine(EngineOptions options, const std::function<EngineOptions()>& find);

}  // namespace warploom
