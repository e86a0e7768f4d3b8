#include "fuzz/targets.h"

#include <fstream>

#include "base/log_sink.h"
#include "base/random_id.h"

namespace warploom::fuzz {
namespace {

namespace fs = std::filesystem;

struct Scratch {
  ~Scratch() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  fs::path path = fs::temp_directory_path() / random_id("warploom-fuzz-", 16);
};

}  // namespace

const std::map<std::string, Target>& targets() {
  redirect_log([](LogLevel, std::string_view) {});
  static const std::map<std::string, Target> all{{"config", config},
                                                 {"reply", reply},
                                                 {"request", request},
                                                 {"safetensors", safetensors},
                                                 {"transfer", transfer}};
  return all;
}

fs::path tests_folder() { return TESTS_FOLDER; }

fs::path write_scratch(const std::string& name, std::string_view bytes) {
  static const Scratch scratch;
  const fs::path path = scratch.path / name;
  fs::create_directories(path.parent_path());
  fs::remove(path);  // To rewrite a file would make the system flush it.
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

}  // namespace warploom::fuzz
