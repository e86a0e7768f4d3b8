#include "server/openai/kv_transfer.h"

namespace warploom::openai {

// Only the name counts: an address in a request is never used.
void read_kv_transfer(const Call& call, Generation& generation) {
  const Handover handover = call.model->source.engine.handover;
  if (handover == Handover::kNone) return;
  const Field params = call.body["kv_transfer_params"];
  const bool gives = handover == Handover::kGives;
  if (!params[gives ? "do_remote_decode" : "do_remote_prefill"].boolean(false)) return;
  generation.giver = gives ? call.model->transfer->name() : params["remote_engine_id"].string();
}

bool offers_pages(const Generation& generation) {
  return generation.giver && generation.model->source.engine.handover == Handover::kGives;
}

// "push" has the router call both servers at once from then on, provided that there is an address.
void add_kv_transfer(const Generation& generation, JsonText& answer) {
  const ServedModel& model = *generation.model;
  if (!offers_pages(generation)) return;
  JsonText params = JsonText::object({{"do_remote_prefill", true},
                                      {"do_remote_decode", false},
                                      {"remote_engine_id", *generation.giver},
                                      {"remote_host", model.transfer->place().host},
                                      {"remote_port", model.transfer->place().port}});
  if (model.source.engine.gives_early) params.add("transfer_mode", "push");
  answer.add("kv_transfer_params", params);
}

}  // namespace warploom::openai
