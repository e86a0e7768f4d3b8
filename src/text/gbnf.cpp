// llguidance matches a terminal with one automaton, and a rule with a parser that is far slower and
// gives up if it must take single characters. So all that reaches no recursion becomes a terminal.
#include "text/gbnf.h"

#include <algorithm>
#include <cctype>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/error.h"

namespace warploom {
namespace {

constexpr int kMaxDepth = 24;  // Of groups and repeats. Lark's parser takes 30.
constexpr std::string_view kEmpty = R"("")";

struct Item;
using Items = std::vector<Item>;
using Choices = std::vector<Items>;

// One of a rule, a group and a literal.
struct Item {
  int rule = -1;
  Choices group;
  std::string literal;  // In Lark, as is `repeat`.
  std::string repeat;
};

struct Rule {
  std::string_view name;
  Choices body;            // Empty until it is defined.
  std::vector<int> users;  // The rules that name it, once for each time.
  int open_uses = 0;       // How often it names a rule that is not known to be regular.
};

bool is_name_character(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '-' || c == '_';
}

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) { skip_space(); }

  bool at_definition() {
    const size_t start = at_;
    const bool found = !name().empty() && text_.substr(at_).starts_with("::=");
    at_ = start;
    return found;
  }

  // Rule 0 is the root.
  std::vector<Rule> parse() && {
    rule_named("root");
    while (at_ < text_.size()) {
      if (!at_definition()) fail("expected a rule, as in name ::= \"text\"");
      current_ = rule_named(name());
      if (!rules_[current_].body.empty()) fail("this rule was defined before");
      take("::=");
      Choices body = choices(0);
      rules_[current_].body = std::move(body);
    }
    for (const Rule& rule : rules_) {
      if (rule.body.empty()) throw InputError("the rule {:.100} is not defined", rule.name);
    }
    return std::move(rules_);
  }

 private:
  [[noreturn]] void fail(std::string_view what) const {
    throw InputError("line {}: {}", 1 + std::ranges::count(text_.substr(0, at_), '\n'), what);
  }

  bool at_any_of(std::string_view characters) const {
    return at_ < text_.size() && characters.find(text_[at_]) != std::string_view::npos;
  }

  void skip_space() {
    while (at_any_of(" \t\r\n#")) {
      at_ = text_[at_] == '#' ? std::min(text_.find('\n', at_), text_.size()) : at_ + 1;
    }
  }

  bool take(std::string_view symbol) {
    if (!text_.substr(at_).starts_with(symbol)) return false;
    at_ += symbol.size();
    skip_space();
    return true;
  }

  std::string_view name() {
    const size_t start = at_;
    while (at_ < text_.size() && is_name_character(text_[at_])) ++at_;
    const std::string_view found = text_.substr(start, at_ - start);
    skip_space();
    return found;
  }

  int rule_named(std::string_view rule_name) {
    const auto [entry, is_new] = numbers_.try_emplace(rule_name, static_cast<int>(rules_.size()));
    if (is_new) rules_.push_back({.name = rule_name});
    return entry->second;
  }

  Choices choices(int depth) {
    Choices all(1);
    while (at_ < text_.size() && !at_any_of(")") && !at_definition()) {
      if (take("|")) {
        all.emplace_back();
      } else {
        all.back().push_back(item(depth));
      }
    }
    return all;
  }

  Item item(int depth) {
    Item found = atom(depth);
    while (at_any_of("*+?{")) {
      if (!found.repeat.empty()) {
        check_depth(++depth);
        Item outer{.group = Choices(1)};
        outer.group[0].push_back(std::move(found));
        found = std::move(outer);
      }
      found.repeat = repeat();
    }
    return found;
  }

  void check_depth(int depth) const {
    if (depth > kMaxDepth) fail(fmt::format("groups are nested more than {} deep", kMaxDepth));
  }

  Item atom(int depth) {
    if (take("(")) {
      check_depth(depth + 1);
      Item group{.group = choices(depth + 1)};
      if (!take(")")) fail("expected )");
      return group;
    }
    if (take(".")) return {.literal = "/(?s:.)/"};
    if (at_any_of("\"'[")) return {.literal = characters()};
    const std::string_view used = name();
    if (used.empty()) fail("expected a string, a character class, a group or a rule's name");
    const int rule = rule_named(used);
    rules_[rule].users.push_back(current_);
    ++rules_[current_].open_uses;
    return {.rule = rule};
  }

  std::string repeat() {
    std::string found(1, text_[at_]);
    take(found);
    if (found != "{") return found;
    for (; at_any_of("0123456789,"); skip_space()) found += text_[at_++];
    if (!take("}")) fail("expected a count, as in {2}, {2,} or {2,5}");
    return found + '}';
  }

  // A string or a character class, as a regex.
  std::string characters() {
    const char open = text_[at_++];
    const bool is_class = open == '[';
    const char close = is_class ? ']' : open;
    std::string regex;
    if (is_class && at_any_of("^")) regex += text_[at_++];
    for (bool may_range = false; !take({&close, 1});) {
      const bool is_range = may_range && at_any_of("-") && !text_.substr(at_).starts_with("-]");
      if (is_range) regex += text_[at_++];
      regex += character(is_class);
      may_range = is_class && !is_range;
    }
    if (is_class) return fmt::format("/[{}]/", regex);
    return regex.empty() ? std::string(kEmpty) : fmt::format("/{}/", regex);
  }

  // As a regex.
  std::string character(bool in_class) {
    const auto next = [&] {
      if (at_ == text_.size()) fail("a string or a character class is not closed");
      return static_cast<unsigned char>(text_[at_++]);
    };
    unsigned char c = next();
    if (c == '\\') {
      c = next();
      if (c == 'x' || c == 'u' || c == 'U') return code_point(c == 'x' ? 2 : c == 'u' ? 4 : 8);
      const std::string_view known = in_class ? "nrtfvdDsSwW" : "nrtfv";
      if (known.find(static_cast<char>(c)) != known.npos) return {'\\', static_cast<char>(c)};
      if (std::isalnum(c) != 0) fail(fmt::format("\\{} is not an escape", static_cast<char>(c)));
    }
    if (c < 0x80 && std::isalnum(c) == 0) return fmt::format("\\x{:02x}", c);
    std::string bytes(1, static_cast<char>(c));
    while (at_ < text_.size() && (text_[at_] & 0xC0) == 0x80) bytes += text_[at_++];
    return bytes;
  }

  std::string code_point(int digits) {
    for (int i = 0; i < digits; ++i, ++at_) {
      if (!at_any_of("0123456789abcdefABCDEF")) fail(fmt::format("expected {} hex digits", digits));
    }
    return fmt::format("\\x{{{}}}", text_.substr(at_ - digits, digits));
  }

  std::string_view text_;
  size_t at_ = 0;
  std::vector<Rule> rules_;
  std::unordered_map<std::string_view, int> numbers_;
  int current_ = 0;  // The rule being defined.
};

// Regular rule n becomes the terminal Tn, and another the rule rn.
class Writer {
 public:
  explicit Writer(std::vector<Rule> rules) : rules_(std::move(rules)) {
    std::vector<int> regular;
    for (int rule = 0; rule < std::ssize(rules_); ++rule) {
      if (is_regular(rule)) regular.push_back(rule);
    }
    for (size_t i = 0; i < regular.size(); ++i) {
      for (const int user : rules_[regular[i]].users) {
        if (--rules_[user].open_uses == 0) regular.push_back(user);
      }
    }
  }

  std::string write() && {
    define("start", name_of(0));
    for (int rule = 0; rule < std::ssize(rules_); ++rule) {
      define(name_of(rule), spell(rules_[rule].body, is_regular(rule)));
    }
    return std::move(lark_);
  }

 private:
  bool is_regular(int rule) const { return rules_[rule].open_uses == 0; }

  bool is_regular(const Item& item) const {
    if (item.rule >= 0) return is_regular(item.rule);
    return std::ranges::all_of(item.group, [&](const Items& items) {
      return std::ranges::all_of(items, [&](const Item& inner) { return is_regular(inner); });
    });
  }

  std::string name_of(int rule) const {
    return fmt::format("{}{}", is_regular(rule) ? 'T' : 'r', rule);
  }

  void define(const std::string& name, const std::string& body) {
    lark_ += fmt::format("{}: {}\n", name, body);
  }

  std::string spell(const Choices& choices, bool in_terminal) {
    std::string text;
    for (const Items& items : choices) {
      if (!text.empty()) text += "| ";
      text += items.empty() ? std::string(kEmpty) : spell(std::span(items), in_terminal);
    }
    return text;
  }

  // Outside a terminal, each run of regular items becomes one.
  std::string spell(std::span<const Item> items, bool in_terminal) {
    const auto stays = [&](const Item& item) { return in_terminal || !is_regular(item); };
    std::string text;
    while (!items.empty()) {
      const size_t run = std::ranges::find_if(items, stays) - items.begin();
      if (run > 0) {
        const std::string name = fmt::format("RUN{}", runs_++);
        define(name, spell(items.first(run), true));
        text += name;
      } else {
        const Item& item = items.front();
        if (item.rule >= 0) text += name_of(item.rule);
        if (!item.group.empty()) text += fmt::format("({})", spell(item.group, in_terminal));
        text += item.literal + item.repeat;
      }
      text += ' ';
      items = items.subspan(std::max<size_t>(run, 1));
    }
    return text;
  }

  std::vector<Rule> rules_;
  std::string lark_;
  int runs_ = 0;
};

}  // namespace

bool is_gbnf(std::string_view grammar) { return Parser(grammar).at_definition(); }

std::string gbnf_to_lark(std::string_view grammar) {
  return Writer(Parser(grammar).parse()).write();
}

}  // namespace warploom
