include(web/embed.cmake)

warploom_library(server
  SOURCES
    access.cpp
    all_routes.cpp
    generation.cpp
    http_exchange.cpp
    http_server.cpp
    http_syntax.cpp
    json.cpp
    metrics.cpp
    route.cpp
    router.cpp
    served_model.cpp
    service.cpp
    upkeep_routes.cpp
    waiting_room.cpp
    anthropic/answer.cpp
    anthropic/call.cpp
    anthropic/routes.cpp
    nitro/routes.cpp
    openai/answer.cpp
    openai/chat.cpp
    openai/chat_body.cpp
    openai/completions.cpp
    openai/json_text.cpp
    openai/kv_transfer.cpp
    openai/logprobs.cpp
    openai/output_format.cpp
    openai/response_writer.cpp
    openai/responses.cpp
    openai/routes.cpp
    openai/shared_fields.cpp
    openai/tokenize.cpp
    tgi/answer.cpp
    tgi/call.cpp
    tgi/routes.cpp
    web/routes.cpp
    "${CMAKE_CURRENT_BINARY_DIR}/web_files.cpp"
  USES engine transfer)
target_link_libraries(warploom_server PRIVATE Boost::headers $<$<PLATFORM_ID:Windows>:mswsock>)
set_source_files_properties(tgi/routes.cpp PROPERTIES
  COMPILE_DEFINITIONS WARPLOOM_VERSION="${PROJECT_VERSION}")
