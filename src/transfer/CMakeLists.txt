if(WIN32)
  warploom_library(transfer SOURCES address.cpp no_transfer.cpp USES scheduler backend)
  return()
endif()

warploom_library(transfer
  SOURCES address.cpp giver.cpp network.cpp socket_address.cpp taker.cpp transfer.cpp
  USES scheduler backend)
set_source_files_properties(transfer.cpp PROPERTIES
  COMPILE_DEFINITIONS WARPLOOM_VERSION="${PROJECT_VERSION}")
