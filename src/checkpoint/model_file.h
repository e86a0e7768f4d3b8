#pragma once

#include <filesystem>
#include <memory>

#include "base/os.h"

namespace warploom {

// Maps one file of a model's folder. Throws InputError for what a failed download leaves in its
// place: nothing, a broken link, an empty file or a Git LFS pointer.
std::unique_ptr<MappedFile> map_model_file(const std::filesystem::path& path);

// True for a broken link too, so that an optional file is never skipped because it is damaged.
bool is_listed(const std::filesystem::path& path);

}  // namespace warploom
