#include "engine/engine.h"

#include <utility>

#include "engine/factory.h"
#include "engine/loop.h"
#include "engine/validation.h"

namespace warploom {
namespace {

Worker worker_of(Backend& backend) {
  return {.steps_in_flight = backend.steps_in_flight(),
          .submit = [&backend](const Step& step) { backend.submit(step); },
          .sample_masked =
              [&backend](std::span<const MaskWord> masks) { backend.sample_masked(masks); },
          .wait = [&backend] { return backend.wait(); },
          .expert_load = [&backend] { return backend.expert_load(); }};
}

}  // namespace

struct Engine::Parts {
  explicit Parts(const EngineOptions& options)
      : loaded(load_model(options)), loop(loaded.scheduling, worker_of(*loaded.backend)) {}

  LoadedModel loaded;
  Loop loop;  // Stops before the model goes.
};

Engine::Engine(const EngineOptions& options) : parts_(std::make_unique<Parts>(options)) {}

// Sinks may call the engine while the loop ends, so parts_ must keep its value until then.
Engine::~Engine() { parts_->loop.stop(); }

const EngineInfo& Engine::info() const { return parts_->loaded.info; }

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

}  // namespace warploom
