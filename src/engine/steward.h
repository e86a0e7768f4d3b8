#pragma once

#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "engine/upkeep.h"
#include "engine/worker.h"
#include "layers/placements.h"
#include "models/schema.h"
#include "scheduler/replicas.h"

namespace warploom {

// Keeps what changes between steps: which memory is asleep, which weights are there, and the
// adapters. So it also knows whether a request can run.
class Steward {
 public:
  Steward(ModelSchema schema, std::filesystem::path folder, EachRank each_rank);

  // For any thread.
  const ModelSchema& schema() const { return schema_; }
  void check(const Request& request) const;  // Throws UnavailableError, or FieldError.
  std::optional<std::string> damage() const;
  MemoryTags sleeping() const;
  std::optional<WeightUpdate> last_update() const;
  std::filesystem::path folder() const;
  std::vector<NamedAdapter> adapters() const;
  bool has_adapter(const std::string& name) const;

  // The others are for the engine's thread. Wakes from a doze, and returns the weights' version.
  std::string admit(Request& request);

  // With no step in flight.
  void wake(const MemoryTags& tags);
  void check_update(const Checkpoint& update);
  void load_adapter(const NamedAdapter& adapter, const AdapterWeights& weights,
                    const Schedulers& schedulers);
  void unload_adapter(const std::string& name, const Schedulers& schedulers);

  // With no request either.
  void sleep(const Sleep& sleep, Schedulers& schedulers);
  void doze(Schedulers& schedulers);  // A sleep that the next request ends.
  // `tensors` have passed check_update.
  std::string update(const WeightUpdate& update, const Checkpoint& tensors, Schedulers& schedulers);

 private:
  struct LoadedAdapter {
    AdapterId id;
    std::filesystem::path folder;
  };

  void fall_asleep(const Sleep& sleep, bool dozes, Schedulers& schedulers);
  void check_weights_awake() const;
  void release(const MemoryTags& tags, bool keeps_weights);
  void drop_unused_adapters(const Schedulers& schedulers);

  const ModelSchema schema_;
  const EachRank each_rank_;
  AdapterId last_adapter_ = kNoAdapter;
  std::set<AdapterId> unloaded_;  // But still in the back ends, for requests that had begun.
  int updates_ = 0;

  // The engine's thread writes these under the mutex, and reads them without.
  mutable std::mutex mutex_;
  MemoryTags sleeping_;
  bool dozes_ = false;
  std::set<std::string> missing_;      // Tensors.
  std::optional<std::string> damage_;  // Why, if a failure has lost some of them.
  bool more_follow_ = false;
  std::optional<std::string> version_;  // From the first update on.
  std::filesystem::path folder_;
  std::map<std::string, LoadedAdapter> adapters_;
};

}  // namespace warploom
