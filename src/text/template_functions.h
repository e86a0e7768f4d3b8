#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace warploom {

// What `transformers` adds to Jinja: the filter tojson, which is Python's json.dumps, and the
// functions strftime_now and raise_exception. `arguments` is as for bridge::HostFunction. Throws
// the message that the template fails with.
std::string call_template_function(std::string_view name, std::string_view arguments);

std::string python_json(const nlohmann::ordered_json& value);  // As `tojson` writes it.

}  // namespace warploom
