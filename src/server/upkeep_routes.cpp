#include "server/upkeep_routes.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/excerpt.h"
#include "server/json.h"

namespace warploom {
namespace {

struct Call {
  ServedModel& model;
  Engine& engine;
  const HttpRequest& http;
  Field body;
};

using Handler = Json (*)(const Call&);

// Whether a parameter with two possible values has the one that is not its default.
bool is_chosen(const Call& call, const char* name, const char* usual, const char* other) {
  const std::vector<std::string> values = call.http.parameters(name);
  if (values.empty() || values.back() == usual) return false;
  if (values.back() == other) return true;
  throw FieldError(name, "{} is '{}'; set it to {} or {}", name, excerpt(values.back()), usual,
                   other);
}

// All, if there is none.
MemoryTags parse_tags(const std::vector<std::string>& names) {
  if (names.empty()) return Sleep{}.tags;
  MemoryTags tags;
  for (const std::string& name : names) {
    const auto* tag =
        std::ranges::find_if(kMemoryTags, [&](MemoryTag each) { return name_of(each) == name; });
    if (tag == kMemoryTags.end()) {
      throw FieldError("tags", "there is no tag '{}'; use weights or kv_cache", excerpt(name));
    }
    tags.insert(*tag);
  }
  return tags;
}

// Graphs take little memory here, and outlast any sleep.
MemoryTags tags_in_body(const Call& call) {
  std::vector<std::string> names = call.body["tags"].strings();
  return std::erase(names, "cuda_graph") > 0 && names.empty() ? MemoryTags{} : parse_tags(names);
}

Json sleep_state(const Engine& engine) {
  Json tags = Json::array();
  for (const MemoryTag tag : engine.sleeping()) tags.push_back(name_of(tag));
  return {{"is_sleeping", !tags.empty()}, {"tags", tags}};
}

Json success(const std::string& message) { return {{"success", true}, {"message", message}}; }

Json sleep(const Call& call) {
  call.engine.sleep({.level = is_chosen(call, "level", "1", "2") ? 2 : 1,
                     .tags = parse_tags(call.http.parameters("tags")),
                     .cancels = !is_chosen(call, "mode", "abort", "wait")});
  return sleep_state(call.engine);
}

Json wake_up(const Call& call) {
  call.engine.wake(parse_tags(call.http.parameters("tags")));
  return sleep_state(call.engine);
}

Json release_memory(const Call& call) {
  call.engine.sleep({.tags = tags_in_body(call), .cancels = false});
  return sleep_state(call.engine);
}

Json resume_memory(const Call& call) {
  call.engine.wake(tags_in_body(call));
  return sleep_state(call.engine);
}

Json update_from_disk(const Call& call) {
  WeightUpdate update{.source = std::filesystem::path(call.body["model_path"].string()),
                      .cancels = call.body["abort_all_requests"].boolean(false)};
  if (const Field version = call.body["weight_version"]) update.version = version.string();
  Json answer = success("The weights are updated");
  answer["weight_version"] = call.engine.update_weights(update);
  answer["num_paused_requests"] = 0;
  return answer;
}

Json collective_rpc(const Call& call) {
  const Field method = call.body["method"];
  if (method.string() != "reload_weights") method.refuse("reload_weights");
  for (const char* key : {"args", "kwargs"}) {
    if (const Field given = call.body[key]; given && !given.json().empty()) {
      given.refuse("empty; for another folder, call /update_weights_from_disk");
    }
  }
  return {{"results", Json::array({call.engine.update_weights({})})}};
}

Json reset_cache(const Call& call) {
  call.engine.reset_prefix_cache();
  return success("The prefix cache is empty");
}

Json load_adapter(const Call& call) {
  const Field name = call.body["lora_name"];
  call.model.check_adapter_name(name.string());
  call.engine.load_adapter({name.string(), call.body["lora_path"].string()});
  return success("The adapter is loaded");
}

Json unload_adapter(const Call& call) {
  call.engine.unload_adapter(call.body["lora_name"].string());
  return success("The adapter is unloaded");
}

// SGLang's clients look for `success` whatever the status.
ErrorAnswer sglang_error(const HttpError& error) {
  return {error.status(), to_text({{"success", false}, {"message", error.what()}})};
}

}  // namespace

std::vector<Route> upkeep_routes(Service& service, ErrorShape error_shape) {
  const auto post = [&service](std::string path, Handler handler, ErrorShape shape) {
    const auto handle = [&service, handler](const std::shared_ptr<Exchange>& exchange) {
      const std::shared_ptr<ServedModel> model = service.model();
      const std::string text = exchange->take_body();
      const Body body = parse_body(text.empty() ? "{}" : text);
      exchange->respond(
          to_text(handler({*model, model->text.engine(), exchange->request(), Field(*body)})));
    };
    return Route{.method = "POST",
                 .path = std::move(path),
                 .handle = handle,
                 .error_shape = shape,
                 .access = Access::kAdmin};
  };
  const auto is_sleeping = [&service](const std::shared_ptr<Exchange>& exchange) {
    exchange->respond(to_text(sleep_state(service.model()->text.engine())));
  };
  return {
      {"GET", "/is_sleeping", is_sleeping, error_shape, /*instant=*/true},
      post("/sleep", sleep, error_shape),
      post("/wake_up", wake_up, error_shape),
      post("/collective_rpc", collective_rpc, error_shape),
      post("/reset_prefix_cache", reset_cache, error_shape),
      post("/v1/load_lora_adapter", load_adapter, error_shape),
      post("/v1/unload_lora_adapter", unload_adapter, error_shape),
      post("/release_memory_occupation", release_memory, sglang_error),
      post("/resume_memory_occupation", resume_memory, sglang_error),
      post("/update_weights_from_disk", update_from_disk, sglang_error),
      post("/flush_cache", reset_cache, sglang_error),
      post("/load_lora_adapter", load_adapter, sglang_error),
      post("/unload_lora_adapter", unload_adapter, sglang_error),
  };
}

}  // namespace warploom
