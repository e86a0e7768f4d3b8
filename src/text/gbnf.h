#pragma once

#include <string>
#include <string_view>

namespace warploom {

bool is_gbnf(std::string_view grammar);  // Whether it begins with `name ::=`.

// The rule `root` becomes `start`. Throws InputError, with the line, for a broken grammar.
std::string gbnf_to_lark(std::string_view grammar);

}  // namespace warploom
