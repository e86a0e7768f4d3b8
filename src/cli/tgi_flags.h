// The flags and variables of TGI's launcher, for `warploom serve`.
#pragma once

#include "cli/options.h"

namespace warploom {

// Adds the flags, hidden from --help. `serve` has its own already.
void add_tgi_flags(CLI::App& serve);

// Hands their values to our own flags, and throws InputError for one that we cannot honour.
//
// Names such as PORT and API_KEY are common, so variables count only if the model too is given in
// TGI's way, by --model-id or MODEL_ID. Returns whether it is.
bool apply_tgi_flags(CLI::App& serve);

}  // namespace warploom
