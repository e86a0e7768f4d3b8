warploom_library(text
  SOURCES chat_template.cpp hub.cpp reply_text.cpp template_functions.cpp tokenizer.cpp
          tokenizer_config.cpp
  USES checkpoint bridge)
