// The contents of the folder page/, which the build puts into the program.
#pragma once

#include <span>
#include <string_view>

namespace warploom::web {

struct File {
  std::string_view name;
  std::string_view text;
};

std::span<const File> files();

}  // namespace warploom::web
