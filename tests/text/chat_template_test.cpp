#include "text/chat_template.h"

#include <nlohmann/json.hpp>

#include "checkpoint/json_file.h"
#include "text/model_folder.h"

namespace warploom {
namespace {

using Json = nlohmann::ordered_json;

class Template : public testing::Test {
 protected:
  std::string render(const Json& variables = Json::object()) const {
    return ChatTemplate(model.path()).render(variables);
  }

  const ModelFolder model;
};

TEST_F(Template, RendersAsTransformersDoes) {
  const Json file = read_json_file(data_folder() / "templates.json");
  model.write("tokenizer_config.json",
              R"({"bos_token": {"content": "<s>"}, "eos_token": "</s>", "pad_token": null})");
  ASSERT_FALSE(file["cases"].empty());
  for (const Json& example : file["cases"]) {
    SCOPED_TRACE(example["template"].dump());
    model.write("chat_template.jinja", example["template"]);
    EXPECT_NO_THROW(EXPECT_EQ(render(file["variables"]), example["text"].get<std::string>()));
  }
}

TEST_F(Template, PrefersFilesToTheConfigAndTheConfigToTheLegacyFile) {
  const Json with_tools = {{"tools", {"a tool"}}};
  model.write("processor_config.json", R"({"chat_template": "processor"})");
  EXPECT_EQ(render(), "processor");
  model.write("chat_template.json", R"({"chat_template": "legacy"})");
  EXPECT_EQ(render(), "legacy");
  model.write("tokenizer_config.json", R"({"chat_template": "string"})");
  EXPECT_EQ(render(with_tools), "string");
  model.write("tokenizer_config.json", R"({"chat_template": [
      {"name": "tool_use", "template": "listed tools"},
      {"name": "default", "template": "listed"}]})");
  EXPECT_EQ(render(), "listed");
  EXPECT_EQ(render(with_tools), "listed tools");
  model.write("chat_template.jinja", "file");
  EXPECT_EQ(render(with_tools), "file");
  model.write("additional_chat_templates/tool_use.jinja", "file tools");
  EXPECT_EQ(render(), "file");
  EXPECT_EQ(render(with_tools), "file tools");
}

TEST_F(Template, KeepsTheConfigsDefaultBesideAFileForTools) {
  model.write("tokenizer_config.json", R"({"chat_template": "string"})");
  model.write("additional_chat_templates/tool_use.jinja", "file tools");
  EXPECT_EQ(render(), "string");
  EXPECT_EQ(render({{"tools", {"a tool"}}}), "file tools");
}

TEST_F(Template, NamesAFileInAWindowsCodePage) {
  model.write("chat_template.jinja", "R\xE9ponse:");
  EXPECT_THAT([&] { render(); }, is_refused_with("chat_template.jinja is not in UTF-8"));
}

TEST_F(Template, LetsTheCallerOverrideADefault) {
  model.write("chat_template.jinja", "{{ add_generation_prompt }} {{ enable_thinking }}");
  EXPECT_EQ(render({{"add_generation_prompt", false}, {"enable_thinking", true}}), "False True");
}

TEST_F(Template, FailsOnlyOnUseWhenMissingOrBroken) {
  const ChatTemplate missing(model.path());
  EXPECT_FALSE(missing.exists());
  EXPECT_THAT([&] { missing.render(Json::object()); }, is_refused_with("no chat template"));
  model.write("chat_template.jinja", "{% if %}{%");
  const ChatTemplate broken(model.path());
  EXPECT_THAT([&] { broken.render(Json::object()); },
              is_refused_with("chat_template.jinja does not parse"));
}

TEST_F(Template, PassesOnWhatTheTemplateRaises) {
  model.write("chat_template.jinja", "{{ raise_exception('Roles must alternate') }}");
  EXPECT_THAT([&] { render(); }, is_refused_with("Roles must alternate"));
}

TEST_F(Template, NamesAConfigWithATemplateOfTheWrongType) {
  model.write("tokenizer_config.json", R"({"chat_template": 7})");
  EXPECT_THAT([&] { render(); }, is_refused_with("tokenizer_config.json: chat_template"));
}

}  // namespace
}  // namespace warploom
