#include "server/served_model.h"

#include <ctime>
#include <functional>

#include "server/route.h"

namespace warploom {
namespace {

std::unique_ptr<Transfer> open_transfer(const ModelSource& source, Engine& engine) {
  if (source.engine.handover == Handover::kNone) return nullptr;
  return std::make_unique<Transfer>(
      source.transfer, Lender{source.engine.handover, source.engine.gives_early, engine.cache(),
                              std::bind_front(&Engine::end_loan, &engine),
                              std::bind_front(&Engine::stuck_for, &engine)});
}

}  // namespace

ServedModel::ServedModel(ModelSource from)
    : source(std::move(from)),
      text(source.engine),
      transfer(open_transfer(source, text.engine())),
      created(std::time(nullptr)) {
  for (const NamedAdapter& adapter : source.engine.lora_modules) check_adapter_name(adapter.name);
  if (source.update) text.engine().update_weights(*source.update);
}

void ServedModel::check_adapter_name(const std::string& name) const {
  if (name != source.name) return;
  throw FieldError("lora_name", "'{}' is the model's name; give the adapter another name", name);
}

std::string ServedModel::adapter_for(std::string_view asked) const {
  if (std::string name(asked); text.engine().has_adapter(name)) return name;
  // "tgi" is the name in TGI's manual, and huggingface_hub sends "dummy" to a bare URL.
  const bool placeholder = asked.empty() || asked == "tgi" || asked == "dummy";
  if (source.any_name || placeholder || asked == source.name) return "";
  throw HttpError(404, "model", "the model '{:.200}' is not served here; ask for '{}'", asked,
                  source.name);
}

}  // namespace warploom
