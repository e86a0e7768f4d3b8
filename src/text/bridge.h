// The Rust library in bridge/, for this folder alone.
//
// Every pointer is borrowed for the call, and none is null. A function with an Output returns true
// and writes its result there, or returns false and writes why; a panic is such a failure.
// Callbacks never throw.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace warploom::bridge {

template <typename T>
struct Slice {
  const T* data;
  size_t size;
};
using Bytes = Slice<char>;

struct Output {
  void* context;
  void (*write)(void* context, Bytes bytes) noexcept;
};

struct Progress {
  void* context;
  void (*report)(void* context, uint64_t done_bytes, uint64_t total_bytes) noexcept;
};

// Serves a template's tojson, raise_exception and strftime_now. `arguments` is the JSON text of
// [[positional, ...], {keyword: value, ...} or null].
using HostFunction = bool (*)(Bytes name, Bytes arguments, Output out) noexcept;

struct Tokenizer;
struct Template;
struct Hub;
struct Vocabulary;
struct Matcher;

extern "C" {

bool wl_utf8_lossy(Bytes bytes, Output out);

// Drops truncation and padding. The result is the JSON of the tokenizer's decoder.
bool wl_tokenizer_new(Bytes json, Tokenizer** handle, Output out);
void wl_tokenizer_free(Tokenizer* tokenizer);
// The result is an array of 32-bit ids.
bool wl_tokenizer_encode(const Tokenizer* tokenizer, Bytes text, bool add_special, Output out);
// The result has three 32-bit numbers a token: its id, and where its bytes begin and end.
bool wl_tokenizer_offsets(const Tokenizer* tokenizer, Bytes text, bool add_special, Output out);
uint32_t wl_tokenizer_size(const Tokenizer* tokenizer);  // Slow: it copies the vocabulary.
bool wl_tokenizer_decode(const Tokenizer* tokenizer, Slice<int32_t> ids, bool skip_special,
                         Output out);
// A piece is a token as the vocabulary spells it. An unknown id gives "", an unknown piece -1.
bool wl_tokenizer_piece(const Tokenizer* tokenizer, int32_t id, bool* special, Output out);
int64_t wl_tokenizer_id(const Tokenizer* tokenizer, Bytes piece);

bool wl_template_new(Bytes source, HostFunction host, Template** handle, Output out);
void wl_template_free(Template* compiled);
bool wl_template_render(const Template* compiled, Bytes variables_json, Output out);

// If `json` is an object, `overlay` is merged into it. Fails on nesting deeper than 128.
bool wl_json_merge(Bytes json, Bytes overlay, Output out);

// `tokens` has each id's bytes: none if it is never allowed, 0xFF and a name if it is special.
bool wl_vocabulary_new(Slice<Bytes> tokens, int32_t end_token, Vocabulary** handle, Output out);
void wl_vocabulary_free(Vocabulary* vocabulary);
// `kind` is "json_schema", "regex" or "lark". Compiles on a new thread with that much stack. The
// matcher may outlive the vocabulary.
bool wl_matcher_new(const Vocabulary* vocabulary, Bytes kind, Bytes grammar, size_t stack_bytes,
                    Matcher** handle, Output out);
bool wl_matcher_clone(const Matcher* matcher, Matcher** handle, Output out);  // Shares no state.
void wl_matcher_free(Matcher* matcher);
// The result is an array of 32-bit words, with a bit for each of the vocabulary's tokens.
bool wl_matcher_mask(Matcher* matcher, Output out);
bool wl_matcher_accept(Matcher* matcher, int32_t token, Output out);

bool wl_hub_cache(Output out);  // The cache's folder.
bool wl_hub_new(Hub** handle, Output out);
void wl_hub_free(Hub* hub);
// The result is the file's path in the cache. `http_status` becomes 401, 403, 404 or else 0. Fails
// after `silence_seconds` without progress, and on a file of the wrong size, which it deletes.
bool wl_hub_download(const Hub* hub, Bytes model, Bytes revision, Bytes file,
                     uint32_t silence_seconds, Progress progress, int32_t* http_status, Output out);

}  // extern "C"

struct Free {
  void operator()(Tokenizer* tokenizer) const { wl_tokenizer_free(tokenizer); }
  void operator()(Template* compiled) const { wl_template_free(compiled); }
  void operator()(Hub* hub) const { wl_hub_free(hub); }
  void operator()(Vocabulary* vocabulary) const { wl_vocabulary_free(vocabulary); }
  void operator()(Matcher* matcher) const { wl_matcher_free(matcher); }
};
template <typename T>
using Owned = std::unique_ptr<T, Free>;

inline Bytes borrow(std::string_view text) { return {text.data(), text.size()}; }
inline std::string_view view(Bytes bytes) { return {bytes.data, bytes.size}; }

struct Result {
  bool ok = false;
  std::string text;  // The result, or why there is none.
};

// Calls `function` with an Output after `args`.
template <typename Function, typename... Args>
Result call(Function function, Args... args) {
  Result result;
  const auto append = [](void* text, Bytes bytes) noexcept {
    static_cast<std::string*>(text)->append(view(bytes));
  };
  result.ok = function(args..., Output{&result.text, append});
  return result;
}

// Replaces bytes that form no character by U+FFFD.
inline std::string valid_utf8(std::string_view bytes) {
  return call(wl_utf8_lossy, borrow(bytes)).text;
}

}  // namespace warploom::bridge
