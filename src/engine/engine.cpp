#include "engine/engine.h"

#include <utility>

#include "base/error.h"
#include "engine/factory.h"
#include "engine/loop.h"
#include "engine/option_checks.h"
#include "engine/page_mover.h"
#include "engine/steward.h"
#include "engine/validation.h"
#include "models/peft.h"

namespace warploom {

namespace {

constexpr size_t kMaxNameBytes = 256;

void check_name(const char* field, const std::string& name) {
  if (name.empty() || name.size() > kMaxNameBytes) {
    throw FieldError(field, "{} has {} bytes; give it 1 to {}", field, name.size(), kMaxNameBytes);
  }
}

}  // namespace

struct Engine::Parts {
  Parts(const EngineOptions& options, LoadedModel loaded)
      : info(std::move(loaded.info)),
        can_sleep(options.can_sleep()),
        no_upkeep(upkeep_unavailable(options)),
        steward(std::move(loaded.schema), options.folder, std::move(loaded.each_rank)),
        loop(loaded.scheduling, std::move(loaded.worker), hooks(options)),
        cache(std::move(loaded.cache)) {
    if (const SchedulerOptions& sizes = loaded.scheduling; sizes.host_pages > 0) {
      mover.emplace(cache.value(), options.parallelism.data,
                    HostSizes{sizes.host_pages, sizes.host_states},
                    std::bind_front(&Loop::end_move, &loop));
    }
  }

  ~Parts() { loop.stop(); }  // It uses the mover.
  Parts(const Parts&) = delete;
  Parts& operator=(const Parts&) = delete;

  LoopHooks hooks(const EngineOptions& options) {
    return {.admit = std::bind_front(&Steward::admit, &steward),
            .start_move = [this](PageMove move) { mover.value().start(std::move(move)); },
            .idle_seconds = options.idle_sleep,
            .on_idle = std::bind_front(&Steward::doze, &steward)};
  }

  void run(std::string_view what, Unfinished unfinished, const Loop::Work& work) {
    if (no_upkeep) throw InputError("the engine cannot {}: {}", what, *no_upkeep);
    loop.run_task(unfinished, work);
  }

  EngineInfo info;
  bool can_sleep;
  std::optional<std::string> no_upkeep;
  Steward steward;
  Loop loop;
  std::optional<Caches> cache;  // After those two, which own the back ends.
  std::optional<PageMover> mover;
};

Engine::Engine(const EngineOptions& options)
    : parts_(std::make_unique<Parts>(options, load_model(options))) {
  for (const NamedAdapter& adapter : options.lora_modules) load_adapter(adapter);
}

// For the sinks, parts_ must keep its value until the loop has ended.
Engine::~Engine() { parts_->loop.stop(); }

const EngineInfo& Engine::info() const { return parts_->info; }

EngineStats Engine::stats() const { return parts_->loop.stats(); }

std::optional<std::string> Engine::failure() const { return parts_->loop.failure(); }

std::optional<std::string> Engine::damage() const { return parts_->steward.damage(); }

std::chrono::steady_clock::duration Engine::stalled_for() const {
  return parts_->loop.stalled_for();
}

std::vector<RequestId> Engine::submit(std::vector<Submission> submissions) {
  for (Submission& submission : submissions) {
    validate(submission.request, info().model.vocabulary, info().max_model_len);
    // A task may yet change the answer. The loop checks again anyway.
    if (!parts_->loop.has_tasks()) parts_->steward.check(submission.request);
  }
  return parts_->loop.submit(std::move(submissions));
}

RequestId Engine::submit(Request request, EventSink sink) {
  std::vector<Submission> one;
  one.push_back({std::move(request), std::move(sink)});
  return submit(std::move(one)).front();
}

void Engine::cancel(RequestId id) { parts_->loop.cancel(id); }

void Engine::sleep(const Sleep& sleep) {
  if (!parts_->can_sleep) throw InputError("the engine sleeps only with --enable-sleep-mode");
  if (sleep.level != 1 && sleep.level != 2) {
    throw FieldError("level", "level is {}; set it to 1 or 2", sleep.level);
  }
  parts_->run("sleep", sleep.cancels ? Unfinished::kCancel : Unfinished::kFinish,
              [&](Schedulers& schedulers) { parts_->steward.sleep(sleep, schedulers); });
}

void Engine::wake(const MemoryTags& tags) {
  parts_->run("wake", Unfinished::kGoOn, [&](Schedulers&) { parts_->steward.wake(tags); });
}

// It is checked before any request is held up or cancelled for it.
std::string Engine::update_weights(const WeightUpdate& update) {
  Steward& steward = parts_->steward;
  if (update.version) check_name("weight_version", *update.version);
  const auto* given = std::get_if<std::vector<WeightTensor>>(&update.source);
  const auto* folder = std::get_if<std::filesystem::path>(&update.source);
  const Checkpoint tensors =
      given != nullptr
          ? steward.schema().open_update(borrow_tensors(*given))
          : steward.schema().open_update(folder != nullptr ? *folder : steward.folder());
  constexpr std::string_view kWhat = "update its weights";
  parts_->run(kWhat, Unfinished::kGoOn, [&](Schedulers&) { steward.check_update(tensors); });
  std::string version;
  parts_->run(
      kWhat, update.cancels ? Unfinished::kCancel : Unfinished::kFinish,
      [&](Schedulers& schedulers) { version = steward.update(update, tensors, schedulers); });
  return version;
}

void Engine::reset_prefix_cache() {
  parts_->run("reset its prefix cache", Unfinished::kFinish, [](Schedulers& schedulers) {
    for (Scheduler& scheduler : schedulers) scheduler.forget_prefixes(true);
  });
}

void Engine::load_adapter(const NamedAdapter& adapter) {
  check_name("lora_name", adapter.name);
  const AdapterLimits limits = info().adapters;
  if (limits.slots == 0) {
    throw InputError("the GPU has no room for adapters; start the engine with --enable-lora");
  }
  const AdapterWeights weights =
      open_adapter(adapter.folder, parts_->steward.schema().spec(), limits.rank);
  parts_->run("load an adapter", Unfinished::kGoOn, [&](const Schedulers& schedulers) {
    parts_->steward.load_adapter(adapter, weights, schedulers);
  });
}

void Engine::unload_adapter(const std::string& name) {
  parts_->run("unload an adapter", Unfinished::kGoOn, [&](const Schedulers& schedulers) {
    parts_->steward.unload_adapter(name, schedulers);
  });
}

MemoryTags Engine::sleeping() const { return parts_->steward.sleeping(); }

std::optional<WeightUpdate> Engine::last_update() const { return parts_->steward.last_update(); }

std::vector<NamedAdapter> Engine::adapters() const { return parts_->steward.adapters(); }

bool Engine::has_adapter(const std::string& name) const {
  return parts_->steward.has_adapter(name);
}

std::chrono::steady_clock::duration Engine::stuck_for() const { return parts_->loop.stuck_for(); }

Caches& Engine::cache() { return parts_->cache.value(); }

void Engine::end_loan(const LoanEnd& end) { parts_->loop.end_loan(end); }

}  // namespace warploom
