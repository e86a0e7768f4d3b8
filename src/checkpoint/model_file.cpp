#include "checkpoint/model_file.h"

#include "base/error.h"

namespace warploom {

namespace fs = std::filesystem;

std::unique_ptr<MappedFile> map_model_file(const fs::path& path) {
  std::error_code error;
  if (!fs::is_regular_file(path, error)) {
    const char* problem = !is_listed(path)          ? "is missing"
                          : fs::exists(path, error) ? "is not a file"
                                                    : "is a broken link";
    throw InputError("{} {}; download or copy it again", path.string(), problem);
  }
  if (fs::file_size(path, error) == 0) {
    throw InputError("{} is empty; download or copy it again", path.string());
  }
  auto file = std::make_unique<MappedFile>(path);
  const std::string_view text(reinterpret_cast<const char*>(file->bytes().data()),
                              file->bytes().size());
  if (text.starts_with("version https://git-lfs")) {
    throw InputError("{} is a Git LFS pointer, not the file itself; run `git lfs pull` there",
                     path.string());
  }
  return file;
}

bool is_listed(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

}  // namespace warploom
