# Script: copies the Rust library for the crate in CRATE to LIBRARY, from the folder CACHE_DIR. CARGO
# builds it only if no checkout has built the same sources with the same compiler before.
# TRIPLE is Rust's name for another platform, or empty for this one. There, LINKER links the shared
# library that llguidance builds whether or not it is wanted.
cmake_minimum_required(VERSION 3.22)

set(rustc rustc)
if(DEFINED ENV{RUSTC})
  set(rustc "$ENV{RUSTC}")
endif()
cmake_path(GET CARGO PARENT_PATH tools)
find_program(found_rustc "${rustc}" HINTS "${tools}" REQUIRED)
set(ENV{RUSTC} "${found_rustc}")  # Cargo would take the one on PATH.

function(hash_inputs result)
  execute_process(COMMAND "${found_rustc}" -vV WORKING_DIRECTORY "${CRATE}"
                  OUTPUT_VARIABLE inputs COMMAND_ERROR_IS_FATAL ANY)
  string(APPEND inputs "$ENV{RUSTFLAGS}${TRIPLE}\n")
  file(GLOB sources RELATIVE "${CRATE}" "${CRATE}/Cargo.*" "${CRATE}/src/*.rs"
       "${CRATE}/download/*")
  foreach(source IN LISTS sources)
    file(SHA256 "${CRATE}/${source}" hash)
    string(APPEND inputs "${source} ${hash}\n")
  endforeach()
  string(SHA256 hash "${inputs}")
  set(${result} "${hash}" PARENT_SCOPE)
endfunction()

include("${CMAKE_CURRENT_LIST_DIR}/remove_unused.cmake")

hash_inputs(key)
set(kept "${CACHE_DIR}/bridge/${key}.a")

# All checkouts share Cargo's target folder, so one builds at a time. A library appears by a rename,
# so readers need no lock.
if(NOT EXISTS "${kept}")
  file(LOCK "${CACHE_DIR}/bridge" DIRECTORY GUARD PROCESS)
endif()
if(NOT EXISTS "${kept}")
  set(flags --release --locked --target-dir "${CACHE_DIR}/cargo")
  if(TRIPLE)
    list(APPEND flags --target "${TRIPLE}" --config "target.${TRIPLE}.linker='${LINKER}'")
    # Of another platform's standard library, Debian and Ubuntu have only the sources.
    execute_process(COMMAND "${found_rustc}" --print=target-libdir --target "${TRIPLE}"
                    OUTPUT_VARIABLE standard OUTPUT_STRIP_TRAILING_WHITESPACE)
    if(NOT EXISTS "${standard}")
      set(ENV{RUSTC_BOOTSTRAP} 1)
      list(APPEND flags -Zbuild-std=std,panic_unwind)
    endif()
  endif()
  # Cargo judges by file times, so it could take another checkout's bridge for this one's.
  execute_process(COMMAND "${CARGO}" clean --quiet --package warploom-bridge
                          --package warploom-download ${flags}
                  WORKING_DIRECTORY "${CRATE}" COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND "${CARGO}" build ${flags}
                  WORKING_DIRECTORY "${CRATE}" COMMAND_ERROR_IS_FATAL ANY)
  hash_inputs(key_after)
  if(NOT key_after STREQUAL key)
    message(FATAL_ERROR "The bridge's sources changed while they were compiled. Build again")
  endif()
  remove_unused("${CACHE_DIR}/bridge/*.a")
  file(COPY_FILE "${CACHE_DIR}/cargo/${TRIPLE}/release/libwarploom_bridge.a" "${kept}.part")
  file(RENAME "${kept}.part" "${kept}")
endif()

file(TOUCH_NOCREATE "${kept}")
file(COPY_FILE "${kept}" "${LIBRARY}")
