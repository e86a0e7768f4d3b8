# Script: fails unless LIBRARY exports exactly the functions that HEADER declares, and those
# that only the Python binding knows.
cmake_minimum_required(VERSION 3.22)

file(READ "${HEADER}" header)
string(REGEX MATCHALL "\nWARPLOOM_API [^(]+" declared "${header}")
list(TRANSFORM declared REPLACE "^.*[ *\n]" "")
execute_process(COMMAND "${NM}" --dynamic --defined-only "${LIBRARY}"
                OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^\n]+" exported "${symbols}")
list(TRANSFORM exported REPLACE "^.* " "")
list(APPEND declared warploom_private_allocate warploom_private_free warploom_private_op
                     warploom_private_region)
list(SORT declared)
list(SORT exported)
if(NOT declared STREQUAL exported)
  message(FATAL_ERROR "Declared: ${declared}\nExported: ${exported}")
endif()
