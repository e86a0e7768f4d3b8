#include "engine/steward.h"

#include <algorithm>

#include "base/error.h"
#include "base/excerpt.h"
#include "base/log.h"
#include "base/reason.h"
#include "engine/rank.h"

namespace warploom {
namespace {

constexpr const char* kFirstVersion = "0";

std::string names_of(const MemoryTags& tags) {
  std::vector<std::string_view> names;
  for (const MemoryTag tag : tags) names.push_back(name_of(tag));
  return fmt::format("{}", fmt::join(names, ", "));
}

}  // namespace

Steward::Steward(ModelSchema schema, std::filesystem::path folder, EachRank each_rank)
    : schema_(std::move(schema)), each_rank_(std::move(each_rank)), folder_(std::move(folder)) {}

void Steward::check(const Request& request) const {
  const std::scoped_lock lock(mutex_);
  if (!request.adapter.empty() && !adapters_.contains(request.adapter)) {
    throw FieldError("adapter", "no adapter named '{}' is loaded", excerpt(request.adapter));
  }
  if (!sleeping_.empty() && !dozes_) {
    throw UnavailableError("the engine is asleep ({}); wake it first", names_of(sleeping_));
  }
  if (damage_) throw UnavailableError("{}", *damage_);
  if (!missing_.empty()) {
    throw UnavailableError("the weights lack {} ({} tensors in all); update or reload them first",
                           *missing_.begin(), missing_.size());
  }
  if (more_follow_) throw UnavailableError("a weight update has begun; send its last part first");
}

std::optional<std::string> Steward::damage() const {
  const std::scoped_lock lock(mutex_);
  return damage_;
}

MemoryTags Steward::sleeping() const {
  const std::scoped_lock lock(mutex_);
  return sleeping_;
}

std::optional<WeightUpdate> Steward::last_update() const {
  const std::scoped_lock lock(mutex_);
  return version_ ? std::optional(WeightUpdate{folder_, version_}) : std::nullopt;
}

std::filesystem::path Steward::folder() const {
  const std::scoped_lock lock(mutex_);
  return folder_;
}

std::vector<NamedAdapter> Steward::adapters() const {
  const std::scoped_lock lock(mutex_);
  std::vector<NamedAdapter> named;
  named.reserve(adapters_.size());
  for (const auto& [name, adapter] : adapters_) named.push_back({name, adapter.folder});
  return named;
}

bool Steward::has_adapter(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  return adapters_.contains(name);
}

std::string Steward::admit(Request& request) {
  check(request);
  if (dozes_) wake(sleeping());
  request.adapter_id = request.adapter.empty() ? kNoAdapter : adapters_.at(request.adapter).id;
  return version_.value_or(kFirstVersion);
}

void Steward::sleep(const Sleep& sleep, Schedulers& schedulers) {
  if (dozes_ && sleep.tags != sleeping_) wake(sleeping());
  fall_asleep(sleep, false, schedulers);
  log(LogLevel::kInfo, "asleep: {}", names_of(sleeping_));
}

void Steward::doze(Schedulers& schedulers) {
  if (!sleeping_.empty() || !missing_.empty() || more_follow_) return;
  try {
    fall_asleep(Sleep{}, true, schedulers);
    log(LogLevel::kInfo, "asleep until the next request");
  } catch (const Error& error) {
    log(LogLevel::kWarning, "not all memory could be given back: {}", error.what());
  }
}

void Steward::fall_asleep(const Sleep& sleep, bool dozes, Schedulers& schedulers) {
  const bool drops = sleep.level == 2 && sleep.tags.contains(MemoryTag::kWeights);
  {
    const std::scoped_lock lock(mutex_);
    sleeping_.insert(sleep.tags.begin(), sleep.tags.end());
    dozes_ = dozes;
    if (drops) missing_ = schema_.names();
  }
  if (sleep.tags.contains(MemoryTag::kKvCache)) {
    for (Scheduler& scheduler : schedulers) scheduler.forget_prefixes(false);
  }
  release(sleep.tags, !drops);
}

// All or nothing, as a trainer may need the memory that half a wake would take.
void Steward::wake(const MemoryTags& tags) {
  MemoryTags due = sleeping_;
  std::erase_if(due, [&](MemoryTag tag) { return !tags.contains(tag); });
  if (due.empty()) return;
  try {
    each_rank_([&](Rank& rank) { rank.restore(due); });
  } catch (const UnavailableError& error) {
    release(due, missing_ != schema_.names());
    throw UnavailableError("the engine stays asleep: {}; free some and try again", error.what());
  }
  log(LogLevel::kInfo, "awake: {}", names_of(due));
  const std::scoped_lock lock(mutex_);
  std::erase_if(sleeping_, [&](MemoryTag tag) { return due.contains(tag); });
  dozes_ = dozes_ && !sleeping_.empty();
}

void Steward::release(const MemoryTags& tags, bool keeps_weights) {
  each_rank_([&](Rank& rank) {
    // The cache first: a GPU can then recycle its memory while the weights are copied out.
    for (const MemoryTag tag : std::vector(tags.rbegin(), tags.rend())) {
      rank.release(tag, keeps_weights && tag == MemoryTag::kWeights);
    }
  });
}

void Steward::check_weights_awake() const {
  if (sleeping_.contains(MemoryTag::kWeights) && !dozes_) {
    throw UnavailableError("the weights are asleep; wake their tag before you update them");
  }
}

void Steward::check_update(const Checkpoint& update) {
  check_weights_awake();
  each_rank_([&](Rank& rank) { rank.placements().check(update); });
}

std::string Steward::update(const WeightUpdate& update, const Checkpoint& tensors,
                            Schedulers& schedulers) {
  check_weights_awake();      // A sleep may have come between,
  tensors.check_unchanged();  // and a trainer's next save.
  if (dozes_) wake(sleeping());
  for (Scheduler& scheduler : schedulers) scheduler.forget_prefixes(true);
  std::set<std::string> names = schema_.names_in(tensors);
  try {
    each_rank_([&](Rank& rank) { rank.placements().write(tensors, rank.backend()); });
    tensors.check_unchanged();
  } catch (const std::exception& error) {
    const std::scoped_lock lock(mutex_);
    missing_.merge(names);
    damage_ = fmt::format("a weight update failed midway, as {}", reason_of(error));
    throw;
  }
  const std::scoped_lock lock(mutex_);
  std::erase_if(missing_, [&](const std::string& name) { return names.contains(name); });
  if (missing_.empty()) damage_.reset();
  if (const auto* folder = std::get_if<std::filesystem::path>(&update.source)) folder_ = *folder;
  more_follow_ = update.more_follow;
  if (!more_follow_) version_ = update.version ? *update.version : std::to_string(++updates_);
  return version_.value_or(kFirstVersion);
}

void Steward::load_adapter(const NamedAdapter& adapter, const AdapterWeights& weights,
                           const Schedulers& schedulers) {
  if (adapters_.contains(adapter.name)) {
    throw InputError("an adapter named '{}' is loaded already; unload it, or choose another name",
                     excerpt(adapter.name));
  }
  drop_unused_adapters(schedulers);
  const AdapterId id = ++last_adapter_;
  unloaded_.insert(id);  // In case a part of it loads.
  each_rank_([&](Rank& rank) { rank.placements().adapt(id, weights, rank.backend()); });
  weights.checkpoint.check_unchanged();
  unloaded_.erase(id);
  const std::scoped_lock lock(mutex_);
  adapters_[adapter.name] = {id, adapter.folder};
}

void Steward::unload_adapter(const std::string& name, const Schedulers& schedulers) {
  {
    const std::scoped_lock lock(mutex_);
    const auto node = adapters_.extract(name);
    if (!node) throw InputError("no adapter named '{}' is loaded", excerpt(name));
    unloaded_.insert(node.mapped().id);
  }
  drop_unused_adapters(schedulers);
}

void Steward::drop_unused_adapters(const Schedulers& schedulers) {
  std::erase_if(unloaded_, [&](AdapterId id) {
    const auto uses = [&](const Scheduler& scheduler) { return scheduler.uses_adapter(id); };
    if (std::ranges::any_of(schedulers, uses)) return false;
    each_rank_([&](Rank& rank) { rank.backend().drop_adapter(id); });
    return true;
  });
}

}  // namespace warploom
