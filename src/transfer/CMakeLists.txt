warploom_library(transfer SOURCES address.cpp giver.cpp network.cpp taker.cpp transfer.cpp
  USES scheduler backend)
set_source_files_properties(transfer.cpp PROPERTIES
  COMPILE_DEFINITIONS WARPLOOM_VERSION="${PROJECT_VERSION}")
