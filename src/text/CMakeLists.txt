warploom_library(text
  SOURCES call_pattern.cpp chat_dialect.cpp chat_grammar.cpp chat_prompt.cpp chat_template.cpp
          gbnf.cpp gemma_arguments.cpp gemma_grammar.cpp lark_rules.cpp
          grammar.cpp harmony.cpp harmony_parser.cpp harmony_prompt.cpp hub.cpp hub_cache.cpp
          json_text.cpp lark_size.cpp reply_formats.cpp reply_parser.cpp reply_reader.cpp reply_text.cpp
          template_functions.cpp text_limit.cpp tokenizer.cpp tokenizer_config.cpp tool_schema.cpp
  USES checkpoint bridge)
