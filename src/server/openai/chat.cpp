#include "server/openai/answer.h"
#include "server/openai/chat_body.h"
#include "server/openai/shared_fields.h"

namespace warploom::openai {
namespace {

std::optional<int> read_top_logprobs(const Field& body) {
  const Field top = body["top_logprobs"];
  const int count = top ? top.integer(0, kMaxTopLogprobs) : 0;
  if (body["logprobs"].boolean(false)) return count;
  if (count > 0) throw FieldError(top.name(), "top_logprobs needs logprobs to be true");
  return std::nullopt;
}

// Clients join the strings of a call's deltas, so only the first has its id and name.
JsonText function_json(const ToolCallDelta& call) {
  JsonText function = JsonText::object();
  if (!call.id.empty()) function.add("name", call.name);
  return function.add("arguments", call.arguments);
}

struct ChoiceWriter {
  Logprobs logprobs;
  bool stream;
  bool functions;
  bool include_reasoning;
  std::string echo;

  void operator()(JsonText& choice, size_t /*index*/, const ReplyPiece& piece, bool first) const {
    JsonText message = JsonText::object();
    if (!stream) message.add("role", "assistant");
    const std::string text = first ? echo + piece.text : piece.text;
    const bool reasons = include_reasoning && !piece.reasoning.empty();
    if (!text.empty() || (piece.tool_calls.empty() && !(stream && reasons))) {
      message.add("content", text);
    } else if (!stream) {
      message.add("content", JsonText());
    }
    if (reasons)
      message.add("reasoning", piece.reasoning).add("reasoning_content", piece.reasoning);
    if (!piece.tool_calls.empty()) add_calls(message, piece.tool_calls);
    choice.add(stream ? "delta" : "message", message);

    JsonText scores;
    if (logprobs.of_reply()) {
      scores = JsonText::object().add("content", logprobs.chat_entries(piece.generated));
    }
    choice.add("logprobs", scores);
  }

  void add_calls(JsonText& message, const std::vector<ToolCallDelta>& deltas) const {
    if (functions) {  // There is only one call.
      ToolCallDelta joined = deltas.front();
      for (size_t i = 1; i < deltas.size(); ++i) joined.arguments += deltas[i].arguments;
      message.add("function_call", function_json(joined));
      return;
    }
    JsonText calls = JsonText::list();
    for (const ToolCallDelta& delta : deltas) {
      JsonText call = JsonText::object();
      if (stream) call.add("index", delta.index);
      if (!delta.id.empty()) call.add("id", delta.id).add("type", "function");
      calls.push(call.add("function", function_json(delta)));
    }
    message.add("tool_calls", calls);
  }
};

}  // namespace

void handle_chat(const Call& call) {
  const Field& body = call.body;
  Generation generation = read_generation(call);
  Chat chat = read_chat(body);
  ChoiceWriter writer{.logprobs = {read_top_logprobs(body), body, call.model->text.tokenizer()},
                      .stream = body["stream"].boolean(false),
                      .functions = uses_functions(body),
                      .include_reasoning = body["include_reasoning"].boolean(true)};
  if (body["echo"].boolean(false) && chat.messages.back().role == ChatRole::kAssistant) {
    writer.echo = chat.messages.back().content;
  }
  generation.field_names["prompt"] = "messages";
  if (writer.functions) {
    generation.field_names["tools"] = "functions";
    generation.field_names["tool_choice"] = "function_call";
  }
  writer.logprobs.ask_for(generation.requests.front());
  prepare_chat(call, chat, body["response_format"], generation);

  answer(call, std::move(generation), writer.logprobs,
         {.id_prefix = "chatcmpl-",
          .object = "chat.completion",
          .chunk_object = "chat.completion.chunk",
          .finish_with_calls = writer.functions ? "function_call" : "tool_calls",
          .opening_delta = JsonText::object({{"role", "assistant"}, {"content", ""}}),
          .write_choice = writer});
}

}  // namespace warploom::openai
