// Every seed of the fuzzers, and every input with which one has found a fault.
#include <gtest/gtest.h>

#include "base/os.h"
#include "fuzz/targets.h"

namespace warploom::fuzz {
namespace {

TEST(Cases, AreServedOrRefusedCleanly) {
  for (const auto& [name, target] : targets()) {
    int count = 0;
    for (const auto& entry :
         std::filesystem::directory_iterator(tests_folder() / "fuzz/cases" / name)) {
      const MappedFile file(entry.path());
      const std::string input(reinterpret_cast<const char*>(file.bytes().data()),
                              file.bytes().size());
      EXPECT_NO_THROW(target(input)) << entry.path();
      ++count;
    }
    EXPECT_GT(count, 0) << name;
  }
}

}  // namespace
}  // namespace warploom::fuzz
