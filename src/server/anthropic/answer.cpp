#include <nlohmann/json.hpp>
#include <utility>

#include "base/random_id.h"
#include "server/anthropic/call.h"

namespace warploom::anthropic {
namespace {

struct Block {
  enum class Kind { kThinking, kText, kToolUse };

  Kind kind = Kind::kText;
  std::string id;    // kToolUse.
  std::string name;  // kToolUse.
  std::string text;  // So far, unless streamed. For kToolUse, the JSON of its input.
};

// A call that the model did not finish has no input.
Json tool_input(const std::string& text) {
  if (text.empty()) return Json::object();
  try {
    return *parse_body(text);
  } catch (const InputError&) {
    return Json::object();
  }
}

Json block_json(const Block& block, std::string_view signature) {
  if (block.kind == Block::Kind::kText) return {{"type", "text"}, {"text", block.text}};
  if (block.kind == Block::Kind::kThinking) {
    return {{"type", "thinking"}, {"thinking", block.text}, {"signature", signature}};
  }
  return {{"type", "tool_use"},
          {"id", block.id},
          {"name", block.name},
          {"input", tool_input(block.text)}};
}

Json delta_json(Block::Kind kind, const std::string& text) {
  if (kind == Block::Kind::kText) return {{"type", "text_delta"}, {"text", text}};
  if (kind == Block::Kind::kThinking) return {{"type", "thinking_delta"}, {"thinking", text}};
  return {{"type", "input_json_delta"}, {"partial_json", text}};
}

// The three counts of input add up to the prompt.
Json usage_json(const Usage& usage) {
  return {{"input_tokens", usage.prompt_tokens - usage.cached_tokens},
          {"cache_creation_input_tokens", 0},
          {"cache_read_input_tokens", usage.cached_tokens},
          {"output_tokens", usage.generated_tokens},
          {"output_tokens_details", {{"thinking_tokens", usage.reasoning_tokens}}}};
}

// Writes one reply as content blocks: in events as they grow, or in one message at the end.
class Answer {
 public:
  Answer(const Call& call, std::string id, std::string model_name,
         std::shared_ptr<Exchange> exchange)
      : stream_(call.stream),
        thinking_(call.thinking),
        cut_to_context_(call.cut_to_context),
        id_(std::move(id)),
        model_name_(std::move(model_name)),
        exchange_(std::move(exchange)) {}

  void operator()(const Replies& replies, size_t /*index*/, const ReplyPiece& piece) {
    refuse_if_cancelled(piece);
    // Not before the first piece, which tells how much of the prompt was cached.
    if (stream_ && !std::exchange(begun_, true)) {
      send("message_start", "message", message_json(replies.usage()));
    }
    if (thinking_ != ThinkingBlock::kNone && !piece.reasoning.empty()) {
      go_on_with(Block::Kind::kThinking);
      if (thinking_ == ThinkingBlock::kWithText) add(piece.reasoning);
    }
    if (!piece.text.empty()) {
      go_on_with(Block::Kind::kText);
      add(piece.text);
    }
    for (const ToolCallDelta& call : piece.tool_calls) {
      if (!call.id.empty()) open({.kind = Block::Kind::kToolUse, .id = call.id, .name = call.name});
      if (!call.arguments.empty()) add(call.arguments);
    }
    if (piece.finish) finish(piece, replies.usage());
  }

 private:
  void go_on_with(Block::Kind kind) {
    if (blocks_.empty() || blocks_.back().kind != kind) open({.kind = kind});
  }

  void open(Block block) {
    if (stream_) close_block();
    blocks_.push_back(std::move(block));
    if (stream_) send("content_block_start", "content_block", block_json(blocks_.back(), ""));
  }

  void add(const std::string& text) {
    if (stream_) {
      send("content_block_delta", "delta", delta_json(blocks_.back().kind, text));
    } else {
      blocks_.back().text += text;
    }
  }

  // Clients drop thinking that has no signature. Ours is the message's id, and is never checked.
  void close_block() {
    if (blocks_.empty()) return;
    if (blocks_.back().kind == Block::Kind::kThinking) {
      send("content_block_delta", "delta", {{"type", "signature_delta"}, {"signature", id_}});
    }
    send("content_block_stop");
  }

  void finish(const ReplyPiece& last, const Usage& usage) {
    const std::string_view reason = stop_reason(last);
    const Json stop = {
        {"stop_reason", reason},
        {"stop_sequence", reason == "stop_sequence" ? Json(*last.stop_string) : Json()}};
    if (stream_) {
      close_block();
      exchange_->send_named_event(
          "message_delta",
          to_text({{"type", "message_delta"}, {"delta", stop}, {"usage", usage_json(usage)}}));
      send("message_stop");
      exchange_->end_events();
      return;
    }
    Json message = message_json(usage);
    message.update(stop);
    for (const Block& block : blocks_) message["content"].push_back(block_json(block, id_));
    exchange_->respond(to_text(message));
  }

  std::string_view stop_reason(const ReplyPiece& last) const {
    if (last.finish == FinishReason::kLength) {
      return cut_to_context_ ? "model_context_window_exceeded" : "max_tokens";
    }
    if (last.called_tools) return "tool_use";
    return last.stop_string ? "stop_sequence" : "end_turn";
  }

  Json message_json(const Usage& usage) const {
    return {{"id", id_},
            {"type", "message"},
            {"role", "assistant"},
            {"model", model_name_},
            {"content", Json::array()},
            {"stop_reason", nullptr},
            {"stop_sequence", nullptr},
            {"usage", usage_json(usage)}};
  }

  // An event about a block is about the last one.
  void send(std::string_view type, const char* key = nullptr, Json value = nullptr) {
    Json event = {{"type", type}};
    if (type.starts_with("content_block")) event["index"] = blocks_.size() - 1;
    if (key != nullptr) event[key] = std::move(value);
    exchange_->send_named_event(type, to_text(event));
  }

  bool stream_;
  ThinkingBlock thinking_;
  bool cut_to_context_;
  std::string id_;
  std::string model_name_;
  std::shared_ptr<Exchange> exchange_;
  std::vector<Block> blocks_;
  bool begun_ = false;
};

}  // namespace

void answer(Call call, Service& service, std::shared_ptr<ServedModel> model,
            const std::shared_ptr<Exchange>& exchange) {
  const std::string id = random_id("msg_");
  exchange->add_header("request-id", id);

  Generation generation{.options = call.options, .field_names = {{"prompt", "messages"}}};
  if (call.stream) generation.on_start = [exchange] { exchange->begin_events(); };
  const std::string& adapter = call.request.adapter;
  generation.on_piece = Answer(call, id, adapter.empty() ? model->source.name : adapter, exchange);
  generation.requests.push_back(std::move(call.request));
  generation.model = std::move(model);
  service.start(exchange, std::move(generation));
}

}  // namespace warploom::anthropic
