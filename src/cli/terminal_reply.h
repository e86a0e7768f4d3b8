#pragma once

#include <string>

#include "engine/replies.h"

namespace warploom {

struct PrintedReply {
  std::string reasoning;
  std::string text;
  bool interrupted = false;
};

// Prints the reply to stdout as it comes, with an empty line after any reasoning, and then its
// speed to stderr. Ctrl-C ends the reply early.
PrintedReply print_reply(TextEngine& model, const Request& request, const ReplyOptions& options);

}  // namespace warploom
