if(NOT WARPLOOM_CUDA)
  warploom_library(cuda SOURCES kernel_sets.cpp no_cuda.cpp USES backend)
  return()
endif()

find_program(nvcc nvcc HINTS "${WARPLOOM_CUDA_ROOT}/bin" NO_CACHE REQUIRED)
file(REAL_PATH "${nvcc}" nvcc)
cmake_path(SET cuda_include NORMALIZE "${nvcc}/../../include")

# The host plans with the list of tiles that the kernels were compiled from.
set(variants "")
if(WARPLOOM_FAST)
  set(variants -DWARPLOOM_FAST)
  set_source_files_properties(gemm_plan.cpp PROPERTIES COMPILE_OPTIONS ${variants})
endif()

if(WARPLOOM_NVTX)
  find_path(nvtx_include nvtx3/nvToolsExt.h HINTS "${WARPLOOM_NVTX_ROOT}/include" "${cuda_include}"
            NO_CACHE REQUIRED)
  set_source_files_properties(cuda_backend.cpp PROPERTIES
    COMPILE_DEFINITIONS WARPLOOM_NVTX COMPILE_OPTIONS "-isystem${nvtx_include}")
endif()

set(common couriers delta_chunks delta_recur delta_scan dispatch general_heads integer_inputs
           latent_rows low_rank ops ops_peers ops_plan peers route rows sample)
set(hopper decode gemm gemm_experts gemm_fp8 gemm_linked general integer_gemm latent_decode
           latent_prefill prefill store_kv)
set(portable gemm gemm_floats gemm_integers general latent)
set(kernel_list "")
set(images "")

# A KernelSet of kernel_sets.h, if WARPLOOM_ARCHITECTURES has one of its cards: the common files and
# those in the folder `kind`, compiled from `level` into the further arguments.
#
# nvcc compiles device code only. A serialized wgmma or an ignored setmaxnreg is an error, and so is
# local memory, but for a few words in portable kernels, whose one source must suit every card's
# allocation of registers. Multiplies and adds fuse only where the source says so, as on the host; exact
# division would be a subroutine call, which costs registers.
function(kernel_set name kind level first_card last_card)
  set(wanted FALSE)
  foreach(card IN LISTS WARPLOOM_ARCHITECTURES)
    if(card GREATER_EQUAL first_card AND card LESS_EQUAL last_card)
      set(wanted TRUE)
    endif()
  endforeach()
  if(NOT wanted)
    return()
  endif()
  list(TRANSFORM ARGN PREPEND "-gencode=arch=compute_${level},code=" OUTPUT_VARIABLE targets)
  set(stack_bytes 0)
  if(kind STREQUAL "portable")
    set(stack_bytes 192)
  endif()
  list(TRANSFORM ${kind} PREPEND "${kind}/" OUTPUT_VARIABLE own)
  string(COMPARE EQUAL "${kind}" portable is_portable)
  string(REPLACE "a" "" number "${level}")
  string(APPEND kernel_list " SET(${name}, ${is_portable}, ${number}, ${first_card}, ${last_card})")
  file(MAKE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/${name}")
  foreach(source IN LISTS own common)
    cmake_path(GET source FILENAME file)
    set(image "${CMAKE_CURRENT_BINARY_DIR}/${name}/${file}.fatbin")
    add_custom_command(
      OUTPUT "${image}"
      COMMAND "${CMAKE_COMMAND}" "-DIMAGE=${image}" "-DCACHE_DIR=${WARPLOOM_CACHE}/kernels"
              "-DSOURCES=${PROJECT_SOURCE_DIR}/src" -DSTACK_BYTES=${stack_bytes}
              -P "${CMAKE_CURRENT_SOURCE_DIR}/compile_kernel.cmake" --
              "${nvcc}" -std=c++20 ${targets} -fmad=false -prec-div=false ${variants}
              --expt-relaxed-constexpr -Xfatbin=-compress-all -Werror=all-warnings
              -Xptxas=-v "-I${PROJECT_SOURCE_DIR}/src"
              "${CMAKE_CURRENT_SOURCE_DIR}/kernels/${source}.cu"
      DEPENDS kernels/${source}.cu
      DEPFILE "${image}.d"
      COMMENT "Compiling GPU kernels for ${name}: ${source}.cu"
      VERBATIM)
    string(APPEND kernel_list " FILE(${name}, ${file})")
    list(APPEND images "${image}")
  endforeach()
  set(kernel_list "${kernel_list} END" PARENT_SCOPE)
  set(images "${images}" PARENT_SCOPE)
endfunction()

if(NOT WARPLOOM_ARCHITECTURES)  # pip and Cargo pass on only the environment.
  set(WARPLOOM_ARCHITECTURES "$ENV{WARPLOOM_ARCHITECTURES}")
endif()
if(NOT WARPLOOM_ARCHITECTURES)
  set(WARPLOOM_ARCHITECTURES 75 80 89 90 100)
endif()
kernel_set(turing portable 75 75 75 sm_75 compute_75)
kernel_set(ampere portable 80 80 87 sm_80 compute_80)
kernel_set(ada portable 89 89 89 sm_89 compute_89)
kernel_set(hopper hopper 90a 90 90 sm_90a)
kernel_set(portable portable 90 90 90 sm_90 compute_90)
kernel_set(blackwell portable 90 100 121 sm_100 sm_110 sm_120 compute_90)
if(NOT images)
  message(FATAL_ERROR "WARPLOOM_ARCHITECTURES has no card from 75 to 121: ${WARPLOOM_ARCHITECTURES}")
endif()

set(constants_section .rodata)
if(WIN32)
  set(constants_section [[.rdata, "dr"]])
endif()
configure_file(kernel_images.cpp.in kernel_images.cpp @ONLY)
set(embedded "${CMAKE_CURRENT_BINARY_DIR}/kernel_images.cpp")
set_source_files_properties("${embedded}" PROPERTIES OBJECT_DEPENDS "${images}")

warploom_library(cuda
  SOURCES adapter_image.cpp adapters.cpp attention.cpp attention_plan.cpp buffers.cpp cache_port.cpp
          collectives.cpp cuda_backend.cpp delta_rules.cpp devices.cpp driver.cpp experts.cpp
          gemm.cpp gemm_plan.cpp gpu.cpp integer_gemm.cpp integer_image.cpp item_dealer.cpp
          kernel_sets.cpp latent_attention.cpp matrices.cpp nccl_group.cpp outbox.cpp peer_group.cpp
          portable_gemm.cpp product.cpp region.cpp replica_rows.cpp sizer.cpp split_rows.cpp
          step_graphs.cpp step_queue.cpp stream.cpp tensor_map.cpp transfers.cpp weight_layout.cpp
          weights.cpp
          ops/arena.cpp ops/attention.cpp ops/call.cpp ops/exchange.cpp ops/linked_products.cpp
          ops/operands.cpp ops/products.cpp ops/regions.cpp ops/rows.cpp ops/run.cpp ops/staging.cpp
          "${embedded}"
  USES backend)
target_include_directories(warploom_cuda SYSTEM PRIVATE "${cuda_include}")

# For the kernel benchmarks, which go beneath the Backend interface.
add_library(warploom_cuda_internals INTERFACE)
target_include_directories(warploom_cuda_internals SYSTEM INTERFACE "${cuda_include}")
target_link_libraries(warploom_cuda_internals INTERFACE warploom_cuda)
