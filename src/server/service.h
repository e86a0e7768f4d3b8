// What all protocols share: the model, and the one way to have it generate.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "server/generation.h"
#include "server/route.h"
#include "server/served_model.h"

namespace warploom {

// In the limits on requests, each sample of each prompt counts. What is absent has no limit.
struct ServiceOptions {
  std::optional<int> max_queued_requests;      // Unfinished ones beyond the engine's max_num_seqs.
  std::optional<int> max_concurrent_requests;  // Unfinished ones in all.
  std::optional<int> max_input_tokens;
  double stall_seconds = 120;  // With work but no progress, before health fails.
};

// Any thread may call any method. It outlives the routes and their exchanges.
class Service {
 public:
  explicit Service(const ServiceOptions& options = {});
  ~Service();
  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;

  const ServiceOptions& options() const;

  // Ask once for each call, and keep the result no longer than the call: unloading waits for it.
  std::shared_ptr<ServedModel> model() const;  // A 503 if there is none or its engine has stopped.
  std::shared_ptr<ServedModel> find_model() const;  // Null if there is none.

  // Submits the requests on the exchange's reply thread, within the prefix cache of its API key,
  // cancels them if the client leaves, and records them in the metrics and the log. A full queue
  // (429) or a bad request (400) ends the exchange before on_start.
  void start(const std::shared_ptr<Exchange>& exchange, Generation generation);

  // Both block until the calls that use the current model have ended. If the new model fails to
  // load, `load` throws, and the old one is served again.
  void load(ModelSource source);
  bool unload();  // Whether there was a model.

  void check_room() const;    // Throws the 429 if the queue is full.
  void check_health() const;  // Throws a 503 unless there is a model that makes progress.

  void count_call(int status);  // For the metrics: a call to a route that generates has ended.
  std::string metrics() const;  // In Prometheus's text format.

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace warploom
