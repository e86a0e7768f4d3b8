#pragma once

#include <string_view>

namespace warploom {

// llguidance writes a terminal out in each that names it, and looks at its limits only before it
// does. So forty lines such as `A: B B` would take all memory. This throws InputError for such a
// grammar first, and leaves every other fault to llguidance.
void check_lark_size(std::string_view lark);

}  // namespace warploom
