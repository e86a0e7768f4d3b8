#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "base/os.h"

namespace warploom {

// Maps one file of a model's folder. Throws InputError for what a failed download leaves in its
// place: nothing, a broken link, an empty file or a Git LFS pointer.
std::unique_ptr<MappedFile> map_model_file(const std::filesystem::path& path);

// A text file of a model's folder, as UTF-8 without a byte-order mark. Windows programs write one,
// before UTF-8 or UTF-16. Throws as map_model_file does.
class ModelText {
 public:
  explicit ModelText(const std::filesystem::path& path);

  std::string_view view() const;  // Valid for the object's life.

 private:
  std::unique_ptr<MappedFile> file_;  // Null for UTF-16.
  std::string converted_;
};

// Each throws an InputError with the remedy if the file is a GGUF or a pickle, and else returns.
void refuse_other_format_by_name(const std::filesystem::path& path);
void refuse_other_format_by_content(const std::filesystem::path& path, const MappedFile& file);
void refuse_other_formats_in(const std::filesystem::path& folder);  // By name.

// True for a broken link too, so that an optional file is never skipped because it is damaged.
bool is_listed(const std::filesystem::path& path);

}  // namespace warploom
