#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "text/harmony.h"

namespace warploom {

struct ReasoningFormat;
struct ToolFormat;

// For each tool, the JSON types that each of its parameters may have. None stands for any.
using ParameterTypes = std::map<std::string, std::set<std::string>, std::less<>>;
using ToolTypes = std::map<std::string, ParameterTypes, std::less<>>;

// What to look for in a reply. By default nothing: it is all text.
struct ReplySyntax {
  const ReasoningFormat* reasoning = nullptr;
  bool starts_in_reasoning = false;  // The prompt has opened it.
  const ToolFormat* calls = nullptr;
  std::shared_ptr<const ToolTypes> tools;  // With `calls`.
  bool parallel_calls = true;
  bool calls_after_text = true;          // If not, a marker within the text is text.
  std::optional<HarmonySyntax> harmony;  // Then `reasoning` is null.
};

// A part of a tool call. Calls are numbered from 0, and each ends before anything else comes.
struct ToolCallDelta {
  int index = 0;
  std::string id;         // In a call's first delta, and only there.
  std::string name;       // Likewise.
  std::string arguments;  // The fragments add up to a JSON object, if the model finishes one.
};

}  // namespace warploom
