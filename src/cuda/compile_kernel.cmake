# Runs the command after `--`. ptxas reports a serialized wgmma or an ignored setmaxnreg (C75xx) as
# mere information, which no flag turns into an error.
math(EXPR last "${CMAKE_ARGC} - 1")
foreach(index RANGE 4 ${last})
  list(APPEND command "${CMAKE_ARGV${index}}")
endforeach()
execute_process(COMMAND ${command} RESULT_VARIABLE status OUTPUT_VARIABLE log ERROR_VARIABLE log)
if(NOT status EQUAL 0 OR log MATCHES "C75[0-9][0-9]|Potential Performance Loss")
  message(FATAL_ERROR "${log}")
endif()
