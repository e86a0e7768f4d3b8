// The many spellings of structured output.
#pragma once

#include <optional>
#include <string>

#include "server/json.h"
#include "text/grammar.h"

namespace warploom::openai {

struct OutputFormat {
  Grammar grammar;
  std::string field;  // The one that asked for it.
};

// From `format`, which is `response_format` or `text.format`, or from the body's
// `structured_outputs` or `guided_*`. Throws FieldError, also if more than one asks.
std::optional<OutputFormat> read_output_format(const Field& body, const Field& format);

}  // namespace warploom::openai
