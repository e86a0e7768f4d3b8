include(CMakePackageConfigHelpers)

add_library(warploom_shared SHARED
  api.cpp boundary.cpp caller_mask.cpp dispatcher.cpp event.cpp event_queue.cpp logs.cpp ops.cpp
  order.cpp upkeep.cpp)
add_library(warploom::warploom ALIAS warploom_shared)
target_include_directories(warploom_shared PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" $<INSTALL_INTERFACE:include>)
# Of the server, the linker takes only the reader of OpenAI's messages.
target_link_libraries(warploom_shared PRIVATE warploom_server)
set_source_files_properties(boundary.cpp PROPERTIES
  COMPILE_DEFINITIONS WARPLOOM_VERSION="${PROJECT_VERSION}")

set_target_properties(warploom_shared PROPERTIES
  OUTPUT_NAME warploom EXPORT_NAME warploom VERSION "${PROJECT_VERSION}" SOVERSION 0
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib"
  ARCHIVE_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
# The library is never unloaded: Rust's thread-local destructors and worker threads may outlive that.
if(WIN32)
  target_sources(warploom_shared PRIVATE pin_windows.cpp)
  # warploom.dll and warploom.lib, as every compiler there expects.
  set_target_properties(warploom_shared PROPERTIES
    PREFIX "" IMPORT_PREFIX "" IMPORT_SUFFIX .lib DEFINE_SYMBOL WARPLOOM_EXPORTS)
else()
  set(exports "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
  target_link_options(warploom_shared PRIVATE "LINKER:--version-script=${exports}" LINKER:-z,nodelete)
  set_target_properties(warploom_shared PROPERTIES LINK_DEPENDS "${exports}")
endif()

configure_file(warploom.pc.in warploom.pc @ONLY)
write_basic_package_version_file(warploom-config-version.cmake COMPATIBILITY SameMajorVersion)

install(TARGETS warploom_shared EXPORT warploom LIBRARY DESTINATION lib COMPONENT sdk
  RUNTIME DESTINATION bin COMPONENT sdk ARCHIVE DESTINATION lib COMPONENT sdk)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include/warploom" DESTINATION include COMPONENT sdk)
install(EXPORT warploom FILE warploom-config.cmake NAMESPACE warploom::
  DESTINATION lib/cmake/warploom COMPONENT sdk)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/warploom-config-version.cmake"
  DESTINATION lib/cmake/warploom COMPONENT sdk)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/warploom.pc" DESTINATION lib/pkgconfig COMPONENT sdk)
