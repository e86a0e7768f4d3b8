// What the tests of tools and reasoning share.
#pragma once

#include <fmt/format.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "text/model_folder.h"
#include "text/reply_formats.h"
#include "text/reply_parser.h"

namespace warploom {

inline std::vector<std::string> tool_format_names() {
  std::vector<std::string> names;
  for (const ToolFormat& format : tool_formats()) names.emplace_back(format.name);
  return names;
}

inline std::string read_chat_data(const std::string& name) {
  std::ostringstream text;
  text << std::ifstream(data_folder() / "chat" / name).rdbuf();
  return text.str();
}

// A checkpoint's text files, with one of the templates in data/chat.
inline const std::filesystem::path& with_template(const ModelFolder& model,
                                                  const std::string& name) {
  model.write("tokenizer_config.json", R"({"bos_token": "<s>", "eos_token": "</s>"})");
  model.write("chat_template.jinja", read_chat_data(name + ".jinja"));
  return model.path();
}

struct ParsedReply {
  std::vector<ReplyPart> parts;  // Joined.
  bool called_tools = false;

  ParsedReply() = default;
  ParsedReply(const ReplySyntax& syntax, const std::vector<std::string>& chunks) {
    ReplyParser parser(syntax);
    for (const std::string& chunk : chunks) add(parser.add(chunk));
    add(parser.finish());
    called_tools = parser.called_tools();
  }

  void add(const std::vector<ReplyPart>& more) {
    for (const ReplyPart& part : more) add_part(parts, part.kind, part.text);
  }

  std::string summary() const {
    constexpr std::array kNames{"reasoning", "text", "call", "with"};
    std::string all;
    for (const ReplyPart& part : parts) {
      all += fmt::format("{}{}({})", all.empty() ? "" : " ", kNames.at(static_cast<int>(part.kind)),
                         part.text);
    }
    return all;
  }
};

}  // namespace warploom
