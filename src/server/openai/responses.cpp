// /v1/responses. Nothing is stored, so each call brings its whole conversation.
#include <ctime>

#include "base/random_id.h"
#include "server/generation.h"
#include "server/openai/chat_body.h"
#include "server/openai/kv_transfer.h"
#include "server/openai/response_writer.h"
#include "server/openai/shared_fields.h"

namespace warploom::openai {
namespace {

void refuse_stored_state(const Field& body) {
  for (const char* name : {"previous_response_id", "conversation", "prompt"}) {
    if (!body[name]) continue;
    throw FieldError(name, "{} is not supported, as nothing is stored; put all the items in input",
                     name);
  }
  if (body["background"].boolean(false)) {
    throw FieldError("background", "background is not supported, as nothing is stored");
  }
}

// The assistant's reasoning, text and calls are items of their own, but a template takes them as
// one message, in that order.
void read_item(const Field& item, std::vector<ChatMessage>& messages) {
  const std::string type = item["type"] ? item["type"].string() : "message";
  const bool in_turn = !messages.empty() && messages.back().role == ChatRole::kAssistant;
  const auto turn = [&](bool goes_on) -> ChatMessage& {
    if (!goes_on) messages.push_back({.role = ChatRole::kAssistant});
    return messages.back();
  };
  if (type == "message") {
    const ChatRole role = read_role(item["role"]);
    std::string content = read_content(item["content"]);
    if (role == ChatRole::kAssistant) {
      turn(in_turn && messages.back().content.empty()).content = std::move(content);
    } else {
      messages.push_back({.role = role, .content = std::move(content)});
    }
  } else if (type == "reasoning") {
    const Field parts = item[item["content"].size() > 0 ? "content" : "summary"];
    if (parts.size() > 0) turn(false).reasoning = read_content(parts);
  } else if (type == "function_call") {
    turn(in_turn).tool_calls.push_back(read_tool_call(item, item["call_id"].string()));
  } else if (type == "function_call_output") {
    messages.push_back({.role = ChatRole::kTool,
                        .content = read_content(item["output"]),
                        .tool_call_id = item["call_id"].string()});
  } else {
    item["type"].refuse(
        "message, reasoning, function_call or function_call_output, as only text is served");
  }
}

Chat read_conversation(const Field& body) {
  Chat chat;
  if (const Field instructions = body["instructions"]) {
    chat.messages.push_back({.role = ChatRole::kSystem, .content = instructions.string()});
  }
  const Field input = body["input"];
  if (input.is_string()) {
    chat.messages.push_back({.role = ChatRole::kUser, .content = input.string()});
  } else if (input.is_list() && input.size() > 0) {
    for (size_t i = 0; i < input.size(); ++i) read_item(input.item(i), chat.messages);
  } else {
    input.refuse("a string or a list of at least one item");
  }
  read_tools(body, chat);
  read_template_settings(body, body["reasoning"]["effort"], chat);
  return chat;
}

std::optional<int> read_top_logprobs(const Field& body) {
  const Field top = body["top_logprobs"];
  const int count = top ? top.integer(0, kMaxTopLogprobs) : 0;
  if (count > 0) return count;
  const Field include = body["include"];
  for (size_t i = 0; i < include.size(); ++i) {
    if (include.item(i).string() == "message.output_text.logprobs") return 0;
  }
  return std::nullopt;
}

// A response repeats the settings that it was made with.
JsonText response_head(const Call& call, const Chat& chat, const SamplingParams& sampling) {
  const Field& body = call.body;
  const JsonText plain_text = JsonText::object({{"type", "text"}});
  JsonText head = JsonText::object(
      {{"id", random_id("resp_")},
       {"object", "response"},
       {"created_at", std::time(nullptr)},
       {"model", call.model_name()},
       {"error", JsonText()},
       {"store", false},
       {"truncation", "disabled"},
       {"parallel_tool_calls", chat.parallel_tool_calls},
       {"tool_choice", JsonText::copy(body["tool_choice"], "auto")},
       {"tools", JsonText::copy(body["tools"], JsonText::list())},
       {"metadata", JsonText::copy(body["metadata"], JsonText::object())},
       {"temperature", JsonText::copy(body["temperature"], double{sampling.temperature})},
       {"top_p", JsonText::copy(body["top_p"], double{sampling.top_p})},
       {"text",
        JsonText::object({{"format", JsonText::copy(body["text"]["format"], plain_text)}})}});
  for (const char* name : {"instructions", "max_output_tokens", "reasoning", "user"}) {
    head.add(name, JsonText::copy(body[name]));
  }
  return head;
}

}  // namespace

void handle_response(const Call& call) {
  const Field& body = call.body;
  refuse_stored_state(body);
  Generation generation = read_generation(call);
  if (generation.options.samples > 1) body["n"].refuse("1, as a response has one reply");
  generation.field_names["prompt"] = generation.field_names["messages"] = "input";
  Request& request = generation.requests.front();
  const Logprobs logprobs(read_top_logprobs(body), body, call.model->text.tokenizer());
  logprobs.ask_for(request);
  if (logprobs.of_prompt()) body["prompt_logprobs"].refuse("left out of a response");
  Chat chat = read_conversation(body);
  prepare_chat(call, chat, body["text"]["format"], generation);
  if (!body["stream"].boolean(false)) check_answer_size(generation);

  JsonText head = response_head(call, chat, request.sampling);
  add_kv_transfer(generation, head);
  const auto writer = std::make_shared<ResponseWriter>(call.exchange, body["stream"].boolean(false),
                                                       std::move(head), logprobs);
  generation.on_start = [writer] { writer->start(); };
  generation.on_piece = [writer](const Replies& replies, size_t /*index*/, ReplyPiece piece) {
    writer->add(replies, std::move(piece));
  };
  call.start(std::move(generation));
}

}  // namespace warploom::openai
