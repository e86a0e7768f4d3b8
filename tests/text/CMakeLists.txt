warploom_test(text SOURCES chat_template_test.cpp tokenizer_test.cpp USES text)
target_compile_definitions(text_test PRIVATE TEXT_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
