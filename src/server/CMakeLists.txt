find_package(Boost 1.74 CONFIG REQUIRED)

warploom_library(server
  SOURCES
    http_server.cpp
    json.cpp
    router.cpp
    openai/answer.cpp
    openai/chat.cpp
    openai/completions.cpp
    openai/logprobs.cpp
    openai/routes.cpp
    openai/shared_fields.cpp
  USES engine)
target_link_libraries(warploom_server PRIVATE Boost::headers)
