// The only file that depends on where the checkout is, so that ccache can share the others.
#include <filesystem>

namespace warploom {

std::filesystem::path data_folder() { return TEXT_DATA; }

}  // namespace warploom
