# Script: makes the fatbin IMAGE, and IMAGE.d, with the nvcc command after `--`. ccache cannot hold
# a fatbin, so the folder CACHE_DIR keeps each under a hash of its compiler, flags and preprocessed
# source, in which the checkout's folder SOURCES does not count. No kernel may have more than
# STACK_BYTES of local memory.
cmake_minimum_required(VERSION 3.22)

math(EXPR last "${CMAKE_ARGC} - 1")
foreach(index RANGE ${last})
  if(in_command)
    list(APPEND command "${CMAKE_ARGV${index}}")
  elseif(CMAKE_ARGV${index} STREQUAL "--")
    set(in_command TRUE)
  endif()
endforeach()

list(GET command 0 nvcc)
execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE version COMMAND_ERROR_IS_FATAL ANY)
execute_process(COMMAND ${command} -E OUTPUT_VARIABLE source COMMAND_ERROR_IS_FATAL ANY)

# The preprocessor marks the first line of each file. `nvcc -M` would take twice as long again.
string(REGEX MATCHALL "\n# 1 \"/[^\"]*[^\"/]" files "${source}")
list(REMOVE_DUPLICATES files)
list(TRANSFORM files REPLACE "\n# 1 \"" "")
list(PREPEND files "${IMAGE}:")
list(TRANSFORM files REPLACE "[ #]" "\\\\\\0")
list(JOIN files " " files)
file(WRITE "${IMAGE}.d" "${files}\n")

string(REPLACE "${SOURCES}" "" inputs "${version}${command}${source}")
string(SHA256 key "${inputs}")
set(kept "${CACHE_DIR}/${key}.fatbin")
if(EXISTS "${kept}")
  file(TOUCH_NOCREATE "${kept}")
  file(COPY_FILE "${kept}" "${IMAGE}")
  return()
endif()

# ptxas reports a serialized wgmma or an ignored setmaxnreg (C75xx) as mere information, which no
# flag turns into an error.
execute_process(COMMAND ${command} -fatbin -o "${IMAGE}"
                RESULT_VARIABLE status OUTPUT_VARIABLE log ERROR_VARIABLE log)
if(NOT status EQUAL 0 OR log MATCHES "C75[0-9][0-9]|Potential Performance Loss")
  message(FATAL_ERROR "${log}")
endif()

string(REGEX MATCHALL "[a-z0-9_]+\n *[0-9]+ bytes stack" frames "${log}")
foreach(frame IN LISTS frames)
  string(REGEX MATCH "(.*)\n *([0-9]+)" unused "${frame}")
  if(CMAKE_MATCH_2 GREATER STACK_BYTES)
    file(REMOVE "${IMAGE}")
    message(FATAL_ERROR "${CMAKE_MATCH_1} takes ${CMAKE_MATCH_2} bytes of local memory")
  endif()
endforeach()

# Unless a source changed meanwhile. It appears by a rename, so readers need no lock.
execute_process(COMMAND ${command} -E OUTPUT_VARIABLE source_after COMMAND_ERROR_IS_FATAL ANY)
if(source_after STREQUAL source)
  include("${CMAKE_CURRENT_LIST_DIR}/../../cmake/remove_unused.cmake")
  file(MAKE_DIRECTORY "${CACHE_DIR}")
  remove_unused("${CACHE_DIR}/*.fatbin")
  string(SHA256 own "${IMAGE}")
  file(COPY_FILE "${IMAGE}" "${kept}.${own}")
  file(RENAME "${kept}.${own}" "${kept}")
endif()
