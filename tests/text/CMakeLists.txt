warploom_test(text
  SOURCES chat_dialect_test.cpp chat_grammar_test.cpp chat_template_test.cpp data_folder.cpp
          grammar_test.cpp harmony_test.cpp reply_parser_test.cpp reply_text_test.cpp
          tokenizer_test.cpp
  USES text)
set_source_files_properties(data_folder.cpp PROPERTIES
  COMPILE_DEFINITIONS TEXT_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
