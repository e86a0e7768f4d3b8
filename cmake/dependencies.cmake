# Boost::headers, GoogleTest's targets, and the headers of the other C++ libraries.

if(CMAKE_CROSSCOMPILING)
  # We use only the headers of these, so the host's serve any target. Links keep the rest of
  # /usr/include, such as the host's C library, out of sight.
  set(headers "${PROJECT_BINARY_DIR}/host_headers")
  file(MAKE_DIRECTORY "${headers}")
  foreach(library boost CLI fmt nlohmann spdlog)
    file(CREATE_LINK "/usr/include/${library}" "${headers}/${library}" SYMBOLIC)
  endforeach()
  target_include_directories(warploom_settings SYSTEM INTERFACE "${headers}")
  add_library(Boost::headers INTERFACE IMPORTED)
  set(fmt_DIR "/usr/lib/${CMAKE_HOST_SYSTEM_PROCESSOR}-linux-gnu/cmake/fmt")  # For its version.
  if(WARPLOOM_TESTS)
    add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL)
  endif()
else()
  find_package(Boost 1.74 CONFIG REQUIRED)
  if(WARPLOOM_TESTS)
    find_package(GTest REQUIRED)
  endif()
endif()
find_package(fmt CONFIG REQUIRED)
