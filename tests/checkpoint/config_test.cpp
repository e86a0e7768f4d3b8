#include <nlohmann/json.hpp>

#include "checkpoint/folder.h"
#include "checkpoint/hf_config.h"
#include "checkpoint/json_file.h"

namespace warploom {
namespace {

class JsonFile : public FolderTest {
 protected:
  auto reading(const std::string& text) const {
    return [path = write("a.json", text)] { read_json_file(path); };
  }
};

TEST_F(JsonFile, KeepsKeyOrderAndSkipsAByteOrderMark) {
  EXPECT_EQ(read_json_file(write("a.json", "\xef\xbb\xbf{\"b\": 1,\r\n\"a\": 2}\r\n")).dump(),
            R"({"b":1,"a":2})");
}

TEST_F(JsonFile, NamesUtf16ThatIsCut) {
  EXPECT_TRUE(refused(reading("\xff\xfe{"), {"a.json cannot be read as UTF-16", "save it"}));
}

TEST_F(JsonFile, ReadsPythonsBareFloatsButLeavesStringsAlone) {
  const auto path = write("a.json", R"({"a": [-Infinity, -1], "NaN": "\" NaN \\", "c": NaN})");
  EXPECT_EQ(read_json_file(path).dump(),
            R"({"a":[{"__float__":"-Infinity"},-1],"NaN":"\" NaN \\","c":{"__float__":"NaN"}})");
}

TEST_F(JsonFile, NamesWhatAFailedDownloadLeaves) {
  EXPECT_TRUE(refused(reading(""), {"a.json is empty"}));
  EXPECT_TRUE(refused(reading("{\n\"a\": \"cut\\"), {"a.json is not valid", "line 2"}));
  EXPECT_TRUE(refused(reading("<!DOCTYPE html>"), {"a.json is not valid"}));
  EXPECT_TRUE(refused(reading("[1]"), {"a.json holds a JSON array"}));
  EXPECT_TRUE(refused(reading("version https://git-lfs.github.com/spec/v1\n"), {"git lfs pull"}));
  EXPECT_TRUE(refused([&] { read_json_file(folder() / "b.json"); }, {"b.json is missing"}));
  EXPECT_TRUE(refused([&] { read_json_file(folder()); }, {"is not a file"}));
  std::filesystem::create_symlink("gone", folder() / "link");
  EXPECT_TRUE(refused([&] { read_json_file(folder() / "link"); }, {"link is a broken link"}));
}

TEST_F(JsonFile, RefusesWhatWouldExhaustStackMemoryOrTime) {
  EXPECT_TRUE(refused(reading(std::string(100'000, '[')), {"64 levels"}));
  EXPECT_TRUE(refused(reading("[" + std::string(2'000'000, ',')), {"2000000 values"}));
  std::string keys = "{";
  for (int i = 0; i < 30'001; ++i) keys += fmt::format(R"("{}":0,)", i);
  keys.back() = '}';
  EXPECT_TRUE(refused(reading(keys), {"30000 keys"}));
  EXPECT_EQ(read_sorted_json_file(folder() / "a.json").size(), 30'001);
}

using Config = FolderTest;

TEST_F(Config, ReadsValuesAndFallsBackWhereAbsentOrNull) {
  const HfConfig config(write("config.json", R"({"n": 4096.0, "x": 1, "none": null, "one": 7,
      "many": [7, 8], "empty": {}, "inner": {"on": true}})"));
  EXPECT_EQ(config.get_int("n", {1, 4096}), 4096);
  EXPECT_EQ(config.get_number("x", {0, 1}), 1.0);
  EXPECT_EQ(config.get_int("none", {1, 9}, 3), 3);
  EXPECT_EQ(config.get_string("absent", "fallback"), "fallback");
  EXPECT_TRUE(config.is_null("none"));
  EXPECT_FALSE(config.is_null("absent"));
  EXPECT_EQ(config.get_ints("one"), std::vector{7});
  EXPECT_EQ(config.get_ints("many"), (std::vector{7, 8}));
  EXPECT_FALSE(config.section("empty"));
  EXPECT_TRUE(config.section("inner").value_or(config).get_bool("on", false));
}

TEST_F(Config, NamesTheFileTheKeyAndTheValue) {
  for (const std::string value : {"0", "1.5", "\"3\"", "true", "[3]", "18446744073709551615"}) {
    const HfConfig config(write("config.json", R"({"inner": {"n": )" + value + "}}"));
    EXPECT_TRUE(refused([&] { config.section("inner").value_or(config).get_int("n", {1, 9}, 3); },
                        {"config.json: inner.n is " + value, "from 1 to 9"}));
  }
  const HfConfig config(
      write("config.json", R"({"x": Infinity, "on": "false", "ids": [1, 2e10]})"));
  EXPECT_TRUE(refused([&] { config.get_number("x", {0, 1}); }, {"x is", "Infinity"}));
  EXPECT_TRUE(refused([&] { config.get_bool("on", true); }, {"on is \"false\""}));
  EXPECT_TRUE(refused([&] { config.get_ints("ids"); }, {"ids is [1,"}));
  EXPECT_TRUE(refused([&] { config.get_string("name"); }, {"name is missing"}));
}

}  // namespace
}  // namespace warploom
