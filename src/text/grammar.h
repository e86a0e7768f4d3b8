// Structured output: grammars become token constraints, by llguidance.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "scheduler/constraint.h"
#include "text/tokenizer.h"

namespace warploom {

inline constexpr size_t kMaxGrammarBytes = size_t{1} << 20;
inline constexpr int kMaxJsonWhitespace = 40;  // Characters between two tokens of JSON.

// Describes a reply's whole text, without its end token.
struct Grammar {
  enum class Kind {
    kJsonSchema,  // `text` is the schema's JSON. Properties come in the schema's order.
    kRegex,       // In the syntax of Rust's regex crate.
    kLark,        // In llguidance's dialect, from the rule `start`.
    kEbnf,        // As users send it: GBNF (`root ::= ...`), or else Lark.
  };

  static Grammar json_object();                                 // Any JSON object.
  static Grammar choice(std::span<const std::string> options);  // Exactly one of them.

  Kind kind = Kind::kJsonSchema;
  std::string text;
};

// Pieces of Lark, each usable wherever a rule's name is. All take any text.

std::string lark_literal(std::string_view text);
// JSON of that schema, with bounded whitespace. Throws InputError unless `schema` is JSON.
std::string lark_json(std::string_view schema);
// Any grammar, as a part of another. Throws InputError for one that is too large, and for some
// faults; `compile` finds the rest.
std::string lark_grammar(const Grammar& grammar);
// That very token. Literals, regexes and JSON match only tokens that are Tokenizer::is_text, and
// those in any spelling; so this is the way to ask for a special token.
std::string lark_token(TokenId token);

// Any thread may compile. Construction costs nothing: the first `compile` indexes the vocabulary.
class GrammarCompiler {
 public:
  explicit GrammarCompiler(const Tokenizer& tokenizer);  // Which must outlive the compiler.
  ~GrammarCompiler();
  GrammarCompiler(const GrammarCompiler&) = delete;
  GrammarCompiler& operator=(const GrammarCompiler&) = delete;

  // For Request::constraint; the result needs neither compiler nor tokenizer. Throws FieldError,
  // naming `field`, for a grammar that is broken, too large, unsupported or matches nothing.
  std::shared_ptr<const TokenConstraint> compile(const Grammar& grammar,
                                                 const std::string& field) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace warploom
