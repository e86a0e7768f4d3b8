#include "text/reply_formats.h"

#include <algorithm>
#include <array>

namespace warploom {
namespace {

using Patterns = std::vector<std::string>;

Patterns each_before_each(const Patterns& starts, const Patterns& ends) {
  Patterns joined;
  for (const std::string& start : starts) {
    for (const std::string& end : ends) joined.push_back(start + end);
  }
  return joined;
}

// A call as one JSON object, whose arguments are under `key`.
Patterns json_heads(const std::string& key, const std::string& other_key) {
  return {R"({"name": "$n", ")" + key + R"(": $j)", R"({"name": "$n", ")" + other_key + R"(": $j)",
          R"({"type": "function", "name": "$n", ")" + key + R"(": $j)",
          R"({")" + key + R"(": $a, "name": "$n"})", R"({"name": "$n"})"};
}

ToolFormat qwen() {
  const Patterns heads = each_before_each({"<tool_call>\n"}, json_heads("arguments", "parameters"));
  return {.name = "qwen",
          .first_heads = heads,
          .next_heads = each_before_each({"\n"}, heads),
          .tails = {"}\n</tool_call>", "\n</tool_call>", "}"},
          .markers = {"<tool_call>", "</tool_call>"}};
}

ToolFormat qwen_xml() {
  return {.name = "qwen_xml",
          .first_heads = {"<tool_call>\n<function=$n>\n$x"},
          .next_heads = {"\n<tool_call>\n<function=$n>\n$x"},
          .tails = {"</function>\n</tool_call>", "</function>", "</tool_call>"},
          .markers = {"<tool_call>", "</tool_call>"}};
}

ToolFormat mistral_list() {
  const Patterns heads = json_heads("arguments", "parameters");
  return {.name = "mistral_list",
          .first_heads = each_before_each({"[TOOL_CALLS]["}, heads),
          .next_heads = each_before_each({", "}, heads),
          .tails = {"}", R"(, "id": "$i"})"},
          .closes = {"]"},
          .markers = {"[TOOL_CALLS]"},
          .short_ids = true};
}

ToolFormat mistral() {
  const Patterns heads = {"[TOOL_CALLS]$n[ARGS]$j", "[TOOL_CALLS]$n[CALL_ID]$i[ARGS]$j",
                          "[TOOL_CALLS]$n$j"};
  return {.name = "mistral",
          .first_heads = heads,
          .next_heads = heads,
          .tails = {""},
          .markers = {"[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"},
          .short_ids = true};
}

ToolFormat deepseek(std::string_view name, const std::string& head, const std::string& tail,
                    const std::string& separator) {
  return {.name = name,
          .first_heads = {"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>" + head},
          .next_heads = {separator + "<｜tool▁call▁begin｜>" + head},
          .tails = {tail + "<｜tool▁call▁end｜>"},
          .closes = {"<｜tool▁calls▁end｜>"},
          .markers = {"<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>",
                      "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"}};
}

ToolFormat gemma() {
  const Patterns heads = {"<|tool_call>call:$n$g"};
  return {.name = "gemma",
          .first_heads = heads,
          .next_heads = heads,
          .tails = {"<tool_call|>"},
          .markers = {"<|tool_call>", "<tool_call|>", kGemmaQuote},
          .end_token = "<|tool_response>"};
}

ToolFormat phi() {
  const Patterns heads = json_heads("arguments", "parameters");
  return {.name = "phi",
          .first_heads =
              each_before_each({"<|tool_call|>[", "<|tool_call|>", "functools[", "["}, heads),
          .next_heads = each_before_each({", "}, heads),
          .tails = {"}"},
          .closes = {"]<|/tool_call|>", "]\n<|/tool_call|>", "]", "<|/tool_call|>"},
          .markers = {"<|tool_call|>", "<|/tool_call|>"}};
}

ToolFormat llama() {
  const Patterns heads = json_heads("parameters", "arguments");
  return {.name = "llama",
          .first_heads = each_before_each({"", "<|python_tag|>"}, heads),
          .next_heads = each_before_each({"; ", ""}, heads),
          .tails = {"}"},
          .markers = {"<|python_tag|>"}};
}

}  // namespace

std::span<const ReasoningFormat> reasoning_formats() {
  static constexpr std::array<ReasoningFormat, 3> kFormats{
      {{"<think>", "</think>"}, {"[THINK]", "[/THINK]"}, {"<|channel>thought", "<channel|>"}}};
  return kFormats;
}

std::span<const ToolFormat> tool_formats() {
  static const std::array kFormats{
      qwen(),
      qwen_xml(),
      mistral_list(),
      mistral(),
      deepseek("deepseek_v3", "function<｜tool▁sep｜>$n\n```json\n$j", "\n```", "\n"),
      deepseek("deepseek_v31", "$n<｜tool▁sep｜>$j", "", ""),
      gemma(),
      phi(),
      llama()};  // Last, since it has no marker to be known by.
  return kFormats;
}

const ToolFormat& phi_calls() {
  return *std::ranges::find(tool_formats(), "phi", &ToolFormat::name);
}

}  // namespace warploom
