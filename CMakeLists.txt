cmake_minimum_required(VERSION 3.22)
project(warploom VERSION 0.1.0 LANGUAGES CXX)

option(WARPLOOM_CUDA "Compile the GPU kernels" OFF)
option(WARPLOOM_FAST "Compile fewer variants of the GPU kernels" OFF)
option(WARPLOOM_NVTX "Mark the GPU's steps for profilers" OFF)
option(WARPLOOM_PYTHON "Build the native parts of the wheel; pip sets it" OFF)
option(WARPLOOM_UNITY "Compile files in batches, which is faster from scratch" ON)
option(WARPLOOM_TESTS "Build the tests and the kernel benchmarks" ON)
set(WARPLOOM_CUDA_ROOT "" CACHE PATH "The folder that holds bin/nvcc and include/cuda.h")
set(WARPLOOM_NVTX_ROOT "" CACHE PATH "The folder that holds include/nvtx3, if not the one above")

# Sanitizers compile three times faster without optimization, which only hot loops cannot do without.
set(WARPLOOM_HOT_OPTIONS "" CACHE STRING "Compiler options for kernels, the scheduler and their tests")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

# With paths relative to the checkout, one checkout's objects serve another.
find_program(WARPLOOM_CCACHE ccache)
if(WARPLOOM_CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER
      env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" CCACHE_NOHASHDIR=1 "${WARPLOOM_CCACHE}")
endif()

include(cmake/targets.cmake)
include(cmake/dependencies.cmake)
include(cmake/bridge.cmake)

# A folder includes only those before it.
foreach(folder base comm backend cpu cuda checkpoint layers models cache scheduler transfer text engine
               server cli capi)
  add_subdirectory(src/${folder})
endforeach()

if(WARPLOOM_PYTHON)
  add_subdirectory(bindings/python)
endif()

install(TARGETS warploom RUNTIME DESTINATION bin COMPONENT program)

if(WARPLOOM_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()

if(WARPLOOM_UNITY)
  include(cmake/unity.cmake)
endif()
