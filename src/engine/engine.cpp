#include "engine/engine.h"

#include <utility>

#include "engine/factory.h"
#include "engine/loop.h"
#include "engine/validation.h"

namespace warploom {

struct Engine::Parts {
  explicit Parts(LoadedModel loaded)
      : info(std::move(loaded.info)),
        loop(loaded.scheduling, std::move(loaded.worker)),
        cache(std::move(loaded.cache)) {}

  EngineInfo info;
  Loop loop;
  std::optional<WholeCache> cache;  // After the loop, whose worker owns the back ends.
};

Engine::Engine(const EngineOptions& options)
    : parts_(std::make_unique<Parts>(load_model(options))) {}

// Sinks may call the engine while the loop ends, so parts_ must keep its value until then.
Engine::~Engine() { parts_->loop.stop(); }

const EngineInfo& Engine::info() const { return parts_->info; }

EngineStats Engine::stats() const { return parts_->loop.stats(); }

std::optional<std::string> Engine::failure() const { return parts_->loop.failure(); }

std::chrono::steady_clock::duration Engine::stalled_for() const {
  return parts_->loop.stalled_for();
}

std::vector<RequestId> Engine::submit(std::vector<Submission> submissions) {
  for (Submission& submission : submissions) {
    validate(submission.request, info().model.vocabulary, info().max_model_len);
  }
  return parts_->loop.submit(std::move(submissions));
}

RequestId Engine::submit(Request request, EventSink sink) {
  std::vector<Submission> one;
  one.push_back({std::move(request), std::move(sink)});
  return submit(std::move(one)).front();
}

void Engine::cancel(RequestId id) { parts_->loop.cancel(id); }

std::chrono::steady_clock::duration Engine::stuck_for() const { return parts_->loop.stuck_for(); }

WholeCache& Engine::cache() { return parts_->cache.value(); }

void Engine::end_loan(const LoanEnd& end) { parts_->loop.end_loan(end); }

}  // namespace warploom
