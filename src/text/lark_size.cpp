#include "text/lark_size.h"

#include <algorithm>
#include <cctype>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "base/error.h"

namespace warploom {
namespace {

constexpr int64_t kMaxWrittenBytes = int64_t{4} << 20;
constexpr int kMaxChain = 256;  // Of terminals that name each other.

struct Symbol {
  enum class Kind { kText, kTerminal, kOpen, kClose, kOr, kLoop };
  Kind kind;
  int64_t value = 0;  // The text's bytes, or the terminal's definition.
};

struct Definition {
  std::vector<Symbol> body;
  int64_t bytes = 1;  // Of its longest alternative, written out.
  int chain = 0;      // 0 until it is visited.
};

bool is_name_character(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '-' || c == '%';
}

// Takes a comment, a string, a regex, a special token, a name, or else one character.
std::string_view take_word(std::string_view& lark) {
  const char first = lark.front();
  size_t end = 1;
  if (first == '#' || lark.starts_with("//")) {
    end = lark.find('\n');
  } else if (first == '"' || first == '/') {
    while (end < lark.size() && lark[end] != first) end += lark[end] == '\\' ? 2 : 1;
    ++end;
  } else if (first == '<') {
    end = lark.find('>');
  } else if (is_name_character(first)) {
    end = std::ranges::find_if_not(lark, is_name_character) - lark.begin();
  }
  const std::string_view word = lark.substr(0, end);
  lark.remove_prefix(word.size());
  return word;
}

bool is_terminal(std::string_view word) {
  if (word.starts_with('_')) word.remove_prefix(1);
  return !word.empty() && std::isupper(static_cast<unsigned char>(word.front())) != 0;
}

// One for each terminal, and one for each rule, which nothing refers to.
std::vector<Definition> read_definitions(std::string_view lark) {
  using enum Symbol::Kind;
  struct Place {
    size_t scope = 0;  // Each `%lark {` has names of its own.
    size_t definition = 0;
  };
  std::vector<Definition> definitions(1);
  std::map<std::pair<size_t, std::string_view>, size_t> terminals;
  std::vector<Place> outer;  // For each open brace.
  Place place;
  const auto add_definition = [&] {
    definitions.emplace_back();
    return definitions.size() - 1;
  };
  const auto add = [&](Symbol::Kind kind, size_t value = 0) {
    definitions[place.definition].body.push_back({kind, static_cast<int64_t>(value)});
  };

  for (std::string_view previous = "\n"; !lark.empty();) {
    const std::string_view word = take_word(lark);
    const char first = word.front();
    if (first == ' ' || first == '\t' || first == '\r' || first == '#' || word.starts_with("//"))
      continue;
    const bool begins = (previous == "\n" && first != '|' && first != '\n') || previous == "{";
    if (is_terminal(word)) {
      const auto [entry, is_new] = terminals.try_emplace({place.scope, word});
      if (is_new) entry->second = add_definition();
      if (begins) {
        place.definition = entry->second;
      } else {
        add(kTerminal, entry->second);
      }
    } else if (first == '{') {
      outer.push_back(place);
      if (previous == "%lark") place.scope = place.definition = add_definition();
    } else if (first == '}' && !outer.empty()) {
      place = outer.back();
      outer.pop_back();
    } else if (begins) {
      place.definition = add_definition();
    } else if (first == '(' || first == '[') {
      add(kOpen);
    } else if (first == ')' || first == ']') {
      add(kClose);
    } else if (first == '|') {
      add(kOr);
    } else if (first == '*' || first == '+') {
      add(kLoop);
    } else {
      add(kText, word.size());
    }
    previous = word;
  }
  return definitions;
}

class Measure {
 public:
  explicit Measure(std::vector<Definition> definitions) : definitions_(std::move(definitions)) {}

  void check() {
    for (Definition& definition : definitions_) visit(definition, 0);
  }

 private:
  struct Group {
    int64_t longest = 0;  // Of the alternatives before this one.
    int64_t bytes = 0;
    int64_t last = 0;  // The share of the last item, which a loop takes back: it copies nothing.
  };

  void visit(Definition& definition, int depth) {
    if (depth + definition.chain > kMaxChain) {
      throw InputError("its definitions refer to each other more than {} deep", kMaxChain);
    }
    if (definition.chain > 0) return;
    definition.chain = 1;
    std::vector<Group> groups(1);
    for (const auto& [kind, value] : definition.body) {
      using enum Symbol::Kind;
      Group& group = groups.back();
      if (kind == kText) {
        append(group, value);
      } else if (kind == kTerminal) {
        Definition& named = definitions_[value];
        visit(named, depth + 1);
        definition.chain = std::max(definition.chain, named.chain + 1);
        append(group, named.bytes);
      } else if (kind == kOpen) {
        groups.emplace_back();
      } else if (kind == kClose && groups.size() > 1) {
        append(groups.end()[-2], std::max(group.longest, group.bytes));
        groups.pop_back();
      } else if (kind == kOr) {
        group = {.longest = std::max(group.longest, group.bytes)};
      } else if (kind == kLoop) {
        group.bytes += 1 - std::exchange(group.last, 1);
      }
    }
    definition.bytes = std::max(groups.front().longest, groups.front().bytes);
  }

  void append(Group& group, int64_t bytes) {
    group.bytes += group.last = bytes;
    written_ += bytes;
    if (written_ > kMaxWrittenBytes) {
      throw InputError("written out, its definitions have over {} bytes", kMaxWrittenBytes);
    }
  }

  std::vector<Definition> definitions_;
  int64_t written_ = 0;
};

}  // namespace

void check_lark_size(std::string_view lark) { Measure(read_definitions(lark)).check(); }

}  // namespace warploom
