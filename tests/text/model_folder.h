#pragma once

#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <random>
#include <string>

#include "base/error.h"

namespace warploom {

std::filesystem::path data_folder();  // What data/generate.py wrote.

// A temporary folder.
class ModelFolder {
 public:
  ModelFolder() { std::filesystem::create_directory(path_); }
  ~ModelFolder() { std::filesystem::remove_all(path_); }
  ModelFolder(const ModelFolder&) = delete;
  ModelFolder& operator=(const ModelFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }

  void write(const std::string& name, const std::string& content) const {
    std::filesystem::create_directories((path_ / name).parent_path());
    std::ofstream(path_ / name, std::ios::binary) << content;
  }

 private:
  std::filesystem::path path_ = std::filesystem::temp_directory_path() /
                                ("warploom-text-" + std::to_string(std::random_device()()));
};

inline auto is_refused_with(const std::string& part) {
  return testing::ThrowsMessage<InputError>(testing::HasSubstr(part));
}

}  // namespace warploom
