// The POST routes. Each handler answers its call's exchange, or throws.
#pragma once

#include <memory>

#include "server/json.h"
#include "server/service.h"

namespace warploom::openai {

// It lasts only as long as its handler runs.
struct Call {
  Service& service;
  std::shared_ptr<Exchange> exchange;
  std::shared_ptr<ServedModel> model;
  Field body;
  std::string adapter;  // That `model` names, if any.

  const std::string& model_name() const { return adapter.empty() ? model->source.name : adapter; }
  void start(Generation generation) const {
    for (Request& request : generation.requests) request.adapter = adapter;
    service.start(exchange, std::move(generation));
  }
};

void handle_chat(const Call& call);
void handle_completion(const Call& call);
void handle_response(const Call& call);
void handle_tokenize(const Call& call);
void handle_detokenize(const Call& call);

}  // namespace warploom::openai
