// A call to one of the routes that generate, translated.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/json.h"
#include "server/service.h"

namespace warploom::tgi {

inline constexpr int kMaxBestOf = 16;

// POST / streams if the body says so, and otherwise answers with a list of one.
enum class Endpoint { kGenerate, kGenerateStream, kRoot };

struct Call {
  Request request;
  std::string inputs;
  int best_of = 1;
  bool stream = false;
  bool in_list = false;
  bool details = false;
  bool return_full_text = false;
};

// The tokens of `inputs` that `parameters.truncate` keeps. Both throw FieldError.
std::vector<TokenSpan> read_inputs(const Field& body, const TextEngine& model);
Call read_call(const Field& body, Endpoint endpoint, const TextEngine& model);

// Submits the call, and sends its reply or its error to `exchange`.
void answer(Call call, Service& service, std::shared_ptr<ServedModel> model,
            const std::shared_ptr<Exchange>& exchange);

}  // namespace warploom::tgi
