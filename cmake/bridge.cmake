# Defines warploom_bridge, the static library that Cargo builds from src/text/bridge.

# The crates take minutes to compile, so all build folders and checkouts share one cache.
if(NOT "$ENV{WARPLOOM_CACHE}" STREQUAL "")
  set(cache "$ENV{WARPLOOM_CACHE}")
elseif(NOT "$ENV{XDG_CACHE_HOME}" STREQUAL "")
  set(cache "$ENV{XDG_CACHE_HOME}/warploom")
else()
  set(cache "$ENV{HOME}/.cache/warploom")
endif()
set(WARPLOOM_CACHE "${cache}" CACHE PATH "The folder that keeps Cargo's work, and finished bridges and kernels")
find_program(WARPLOOM_CARGO cargo HINTS "$ENV{HOME}/.cargo/bin" REQUIRED)

set(crate "${PROJECT_SOURCE_DIR}/src/text/bridge")
set(library "${PROJECT_BINARY_DIR}/libwarploom_bridge.a")
set(script "${CMAKE_CURRENT_LIST_DIR}/build_bridge.cmake")
file(GLOB rust_sources CONFIGURE_DEPENDS "${crate}/src/*.rs" "${crate}/download/*")

add_custom_command(OUTPUT "${library}"
  COMMAND "${CMAKE_COMMAND}" "-DCARGO=${WARPLOOM_CARGO}" "-DCRATE=${crate}"
          "-DCACHE_DIR=${WARPLOOM_CACHE}" "-DLIBRARY=${library}"
          "-DTRIPLE=${WARPLOOM_RUST_TARGET}" "-DLINKER=${CMAKE_CXX_COMPILER}" -P "${script}"
  DEPENDS "${script}" "${crate}/Cargo.toml" "${crate}/Cargo.lock" ${rust_sources}
  COMMENT "Building the Rust bridge (several minutes the first time)"
  USES_TERMINAL VERBATIM)
add_custom_target(cargo_bridge DEPENDS "${library}")

add_library(warploom_bridge STATIC IMPORTED GLOBAL)
add_dependencies(warploom_bridge cargo_bridge)
set_target_properties(warploom_bridge PROPERTIES IMPORTED_LOCATION "${library}")
target_link_libraries(warploom_bridge INTERFACE Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(warploom_bridge INTERFACE LINKER:--gc-sections)
if(WIN32)
  target_link_libraries(warploom_bridge INTERFACE bcrypt crypt32 ntdll userenv ws2_32)
else()
  # One crate's assembly lacks the note that keeps the stack from being executable.
  target_link_options(warploom_bridge INTERFACE LINKER:-z,noexecstack)
endif()
