#pragma once

#include <nlohmann/json_fwd.hpp>

namespace warploom {

// Changes a template's variables where gpt-oss's would drop something, fail, or ask the model for
// what it does not know. Throws FieldError for an unknown reasoning effort.
void fit_to_harmony(nlohmann::ordered_json& variables);

}  // namespace warploom
