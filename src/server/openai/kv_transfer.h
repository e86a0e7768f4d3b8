// `kv_transfer_params`, with which vllm-router splits a request over a prefill and a decode server.
#pragma once

#include "server/openai/call.h"
#include "server/openai/json_text.h"

namespace warploom::openai {

// A server ignores what is not meant for its role. Throws FieldError.
void read_kv_transfer(const Call& call, Generation& generation);

// Whether the answer goes to the router, and not on to its client.
bool offers_pages(const Generation& generation);

// Adds to an answer what the router passes on to the decode server, if pages are on offer.
void add_kv_transfer(const Generation& generation, JsonText& answer);

}  // namespace warploom::openai
