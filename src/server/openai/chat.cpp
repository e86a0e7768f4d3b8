#include <nlohmann/json.hpp>

#include "server/openai/job.h"
#include "server/openai/logprobs.h"

namespace warploom::openai {
namespace {

std::string read_content(const Field& content) {
  if (content.is_string()) return content.string();
  if (!content.is_list()) content.refuse("a string or a list of text parts");
  std::string text;
  for (size_t i = 0; i < content.size(); ++i) {
    const Field part = content.item(i);
    if (part["type"].string() != "text") part["type"].refuse("\"text\", as only text is supported");
    if (i > 0) text += '\n';
    text += part["text"].string();
  }
  return text;
}

Json read_message(const Field& message) {
  std::string role = message["role"].string();
  if (role == "developer") role = "system";
  if (role != "system" && role != "user" && role != "assistant") {
    message["role"].refuse("system, developer, user or assistant");
  }
  if (const Field calls = message["tool_calls"]; calls.size() > 0) {
    throw FieldError(calls.name(), "tool_calls is not supported; leave it out");
  }
  const Field content = message["content"];
  Json read = {{"role", role},
               {"content", content || role != "assistant" ? read_content(content) : ""}};
  if (const Field name = message["name"]) read["name"] = name.string();
  return read;
}

Json read_template_variables(const Field& body) {
  Json variables = Json::object();
  const Field extra = body["chat_template_kwargs"];
  for (const std::string& key : extra.keys()) {
    if (const Field value = extra[key]) variables[key] = value.json();
  }
  const Field messages = body["messages"];
  if (messages.size() == 0) messages.refuse("a list of at least one message");
  Json& read = variables["messages"] = Json::array();
  for (size_t i = 0; i < messages.size(); ++i) read.push_back(read_message(messages.item(i)));
  return variables;
}

int read_top_logprobs(const Field& body) {
  const Field top = body["top_logprobs"];
  const int count = top ? top.integer(0, kMaxTopLogprobs) : 0;
  if (body["logprobs"].boolean(false)) return count;
  if (count > 0) throw FieldError(top.name(), "top_logprobs needs logprobs to be true");
  return kNoLogprobs;
}

}  // namespace

Job read_chat(const Field& body, const TextEngine& model) {
  for (const char* name : {"echo", "add_special_tokens"}) {
    if (body[name].boolean(false)) {
      throw FieldError(name, "{} is not supported in a chat; use /v1/completions", name);
    }
  }
  Job job = read_shared_fields(body, model);
  job.id_prefix = "chatcmpl";
  job.object = job.stream ? "chat.completion.chunk" : "chat.completion";
  job.field_names["prompt"] = "messages";

  Request& request = job.requests.back();
  request.sampling.top_logprobs = read_top_logprobs(body);
  const Json variables = read_template_variables(body);
  try {
    request.prompt = model.encode_chat(variables);
  } catch (const InputError& error) {
    throw FieldError("messages", "{}", error.what());
  }

  job.write_choice = [key = job.stream ? "delta" : "message", tokenizer = model.tokenizer(),
                      scored = request.sampling.top_logprobs != kNoLogprobs](
                         Json& choice, size_t /*index*/, const ReplyPiece& piece, bool first) {
    if (first) choice[key]["role"] = "assistant";
    choice[key]["content"] = piece.text;
    choice["logprobs"] = scored ? chat_logprobs(tokenizer, piece.generated) : Json();
  };
  return job;
}

}  // namespace warploom::openai
