#include "server/openai/call.h"
#include "server/openai/chat_body.h"
#include "server/openai/json_text.h"

namespace warploom::openai {

void handle_tokenize(const Call& call) {
  const Field& body = call.body;
  const TextEngine& model = call.model->text;
  const SpecialTokens special =
      body["add_special_tokens"].boolean(true) ? SpecialTokens::kWith : SpecialTokens::kWithout;
  const std::vector<TokenId> tokens = body["messages"]
                                          ? model.render_chat(read_chat(body)).tokens
                                          : model.encode(body["prompt"].string(), special);
  JsonText pieces;
  if (body["return_token_strs"].boolean(false)) {
    pieces = JsonText::list();
    for (const TokenId token : tokens) pieces.push(model.tokenizer()->piece(token));
  }
  call.exchange->respond(JsonText::object({{"count", tokens.size()},
                                           {"max_model_len", model.info().max_model_len},
                                           {"tokens", JsonText::list_of(tokens)},
                                           {"token_strs", pieces}})
                             .text());
}

void handle_detokenize(const Call& call) {
  const TextEngine& model = call.model->text;
  const Field given = call.body["tokens"];
  const size_t most = model.text_limit().bytes;  // /tokenize gives no more.
  if (!given || given.size() > most) given.refuse(fmt::format("a list of at most {} ids", most));
  call.exchange->respond(
      JsonText::object({{"prompt", model.decode(given.tokens(), SpecialTokens::kWith)}}).text());
}

}  // namespace warploom::openai
