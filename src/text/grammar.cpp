#include "text/grammar.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

#include "base/error.h"
#include "text/bridge.h"
#include "text/gbnf.h"
#include "text/grammar_copies.h"
#include "text/lark_size.h"

namespace warploom {
namespace {

// llguidance recurses along chains of rules and of $ref, and an overflow would end the process.
// Only as much of this as a grammar needs becomes resident.
constexpr size_t kCompilerStackBytes = 512 * kMaxGrammarBytes;
constexpr size_t kMaxMessageBytes = 600;  // llguidance quotes whole lines of a grammar.
constexpr char kSpecialMarker = '\xFF';   // llguidance's. No UTF-8 has it.

// The result of a bridge function, whose failure is the grammar's fault.
template <typename Function, typename... Args>
std::string checked(Function function, Args... args) {
  bridge::Result result = bridge::call(function, args...);
  if (result.ok) return std::move(result.text);
  const size_t end = std::min(result.text.find("\n<non-verbose/>"), kMaxMessageBytes);
  const std::string message = bridge::valid_utf8(std::string_view(result.text).substr(0, end));
  throw InputError("{}", message == "NoExtensionBias" ? "no text can match it" : message);
}

void check_size(std::string_view text) {
  if (text.size() <= kMaxGrammarBytes) return;
  throw InputError("it has {} bytes; shorten it to {}", text.size(), kMaxGrammarBytes);
}

std::string with_bounded_whitespace(std::string_view schema) {
  check_size(schema);
  const std::string options = fmt::format(
      R"({{"x-guidance": {{"whitespace_pattern": "[ \\n\\r\\t]{{1,{}}}"}}}})", kMaxJsonWhitespace);
  // The schema `true` has no room for options, and means the same as an empty one.
  const std::string merged =
      checked(bridge::wl_json_merge, bridge::borrow(schema), bridge::borrow(options));
  return merged == "true" ? options : merged;
}

std::string lark_regex(std::string_view regex) {
  if (regex.empty()) return lark_literal("");
  std::string lark = "/";
  bool escaped = false;
  for (const char c : regex) {
    if ((c == '/' || c == '\n') && !escaped) lark += '\\';
    lark += c == '\n' ? 'n' : c;
    escaped = c == '\\' && !escaped;
  }
  if (escaped) throw InputError("the regex ends in a lone backslash");
  return lark + '/';
}

// Of any kind but a schema.
std::string whole_lark(const Grammar& grammar) {
  check_size(grammar.text);
  if (grammar.kind == Grammar::Kind::kRegex) return "start: " + lark_regex(grammar.text);
  if (grammar.kind == Grammar::Kind::kEbnf && is_gbnf(grammar.text)) {
    return gbnf_to_lark(grammar.text);
  }
  return grammar.text;
}

// llguidance's end token is an id of our own, one past the tokenizer's last. The engine knows the
// real ones, of which there may be several or none.
class GrammarMatcher final : public TokenMatcher {
 public:
  GrammarMatcher(bridge::Matcher* handle, TokenId end) : handle_(handle), end_(end) {}

  std::unique_ptr<TokenMatcher> clone() const override {
    bridge::Matcher* copy = nullptr;
    checked(bridge::wl_matcher_clone, handle_.get(), &copy);
    return std::make_unique<GrammarMatcher>(copy, end_);
  }

  bool narrow(std::span<MaskWord> mask) override {
    const std::string bytes = checked(bridge::wl_matcher_mask, handle_.get());
    std::vector<MaskWord> own(std::max(bytes.size() / sizeof(MaskWord), mask.size()));
    std::memcpy(own.data(), bytes.data(), bytes.size());
    const bool may_end = allows(own.data(), end_);
    own[end_ / kMaskWordBits] &= ~mask_bit(end_);
    for (size_t i = 0; i < mask.size(); ++i) mask[i] &= own[i];
    return may_end;
  }

  void accept(TokenId token) override { checked(bridge::wl_matcher_accept, handle_.get(), token); }

 private:
  bridge::Owned<bridge::Matcher> handle_;
  TokenId end_;
};

// Matchers share nothing, so whether one reaches a limit of llguidance never depends on another.
class CompiledGrammar final : public TokenConstraint {
 public:
  CompiledGrammar(bridge::Matcher* handle, TokenId end, std::string field, size_t bytes)
      : first_(handle, end), field_(std::move(field)), bytes_(bytes) {
    first_.narrow({});  // Finds a grammar that cannot begin, and warms what every clone copies.
  }

  std::unique_ptr<TokenMatcher> start() const override { return first_.clone(); }

  void check_copies(size_t replies) const {
    if (bytes_ * replies <= kMaxGrammarBytesInAll) return;
    throw FieldError(field_,
                     "{} comes to {} bytes for each of {} choices, more than {} in all; ask for "
                     "fewer choices at a time",
                     field_, bytes_, replies, kMaxGrammarBytesInAll);
  }

 private:
  GrammarMatcher first_;
  std::string field_;
  size_t bytes_;  // Of the grammar's text.
};

std::string grammar_bytes(const Tokenizer& tokenizer, TokenId token) {
  if (!tokenizer.is_text(token)) {
    const std::string piece = tokenizer.piece(token);
    return piece.empty() ? piece : kSpecialMarker + piece;
  }
  const std::string bytes = tokenizer.token_bytes(token);
  return bytes.find(kSpecialMarker) == std::string::npos ? bytes : "";
}

}  // namespace

void check_grammar_copies(const TokenConstraint* constraint, size_t replies) {
  if (const auto* grammar = dynamic_cast<const CompiledGrammar*>(constraint)) {
    grammar->check_copies(replies);
  }
}

Grammar Grammar::json_object() { return {Kind::kJsonSchema, R"({"type": "object"})"}; }

Grammar Grammar::choice(std::span<const std::string> options) {
  if (options.empty()) return {Kind::kRegex, R"([^\s\S])"};
  std::string lark = "start: CHOICE\nCHOICE: " + lark_literal(options.front());
  for (const std::string& option : options.subspan(1)) lark += '|' + lark_literal(option);
  return {Kind::kLark, lark};
}

std::string lark_literal(std::string_view text) {
  std::string lark = "\"";
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool plain = byte >= 0x20 && byte != 0x7F && c != '"' && c != '\\';
    lark += plain ? std::string(1, c) : fmt::format("\\u{:04x}", byte);
  }
  return lark + '"';
}

std::string lark_json(std::string_view schema) {
  return "%json " + with_bounded_whitespace(schema);
}

std::string lark_grammar(const Grammar& grammar) {
  if (grammar.kind == Grammar::Kind::kJsonSchema) return lark_json(grammar.text);
  return fmt::format("%lark {{\n{}\n}}", whole_lark(grammar));
}

std::string lark_token(TokenId token) { return fmt::format("<[{}]>", token); }

struct GrammarCompiler::State {
  explicit State(const Tokenizer& source) : tokenizer(source) {}

  void index_vocabulary() {
    const std::scoped_lock lock(mutex);
    if (vocabulary) return;
    end = tokenizer.size();
    std::vector<std::string> texts(end + 1);
    for (TokenId token = 0; token < end; ++token) texts[token] = grammar_bytes(tokenizer, token);
    std::vector<bridge::Bytes> tokens(texts.size());
    std::ranges::transform(texts, tokens.begin(), bridge::borrow);
    bridge::Vocabulary* handle = nullptr;
    checked(bridge::wl_vocabulary_new, bridge::Slice<bridge::Bytes>{tokens.data(), tokens.size()},
            end, &handle);
    vocabulary.reset(handle);
  }

  const Tokenizer& tokenizer;
  std::mutex mutex;
  bridge::Owned<bridge::Vocabulary> vocabulary;  // Set once, as is `end`.
  TokenId end = 0;
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer)
    : state_(std::make_unique<State>(tokenizer)) {}

GrammarCompiler::~GrammarCompiler() = default;

std::shared_ptr<const TokenConstraint> GrammarCompiler::compile(const Grammar& grammar,
                                                                const std::string& field) const {
  try {
    const bool is_schema = grammar.kind == Grammar::Kind::kJsonSchema;
    const std::string text =
        is_schema ? with_bounded_whitespace(grammar.text) : whole_lark(grammar);
    if (!is_schema) check_lark_size(text);
    state_->index_vocabulary();
    bridge::Matcher* handle = nullptr;
    checked(bridge::wl_matcher_new, state_->vocabulary.get(),
            bridge::borrow(is_schema ? "json_schema" : "lark"), bridge::borrow(text),
            kCompilerStackBytes, &handle);
    return std::make_shared<CompiledGrammar>(handle, state_->end, field, text.size());
  } catch (const InputError& error) {
    throw FieldError(field, "{} cannot be enforced: {}", field, error.what());
  }
}

}  // namespace warploom
