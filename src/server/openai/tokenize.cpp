#include <algorithm>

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
  const Tokenizer* tokenizer = model.tokenizer();
  if (tokenizer == nullptr) {
    throw FieldError("tokens", "the model has no tokenizer.json; add the file to its folder");
  }
  const Field given = call.body["tokens"];
  const size_t most = kMaxPromptBytesPerToken * model.info().max_model_len;  // As /tokenize gives.
  if (!given || given.size() > most) given.refuse(fmt::format("a list of at most {} ids", most));
  const std::vector<TokenId> tokens = given.tokens();
  const int vocabulary = std::max(model.info().model.vocabulary, tokenizer->size());
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (tokens[i] < vocabulary) continue;
    throw FieldError("tokens", "tokens[{}] is {}; this model's ids are from 0 to {}", i, tokens[i],
                     vocabulary - 1);
  }
  call.exchange->respond(
      JsonText::object({{"prompt", tokenizer->decode(tokens, SpecialTokens::kWith)}}).text());
}

}  // namespace warploom::openai
