if(NOT WARPLOOM_CUDA)
  warploom_library(cuda SOURCES no_cuda.cpp USES backend)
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

# nvcc compiles device code only. A spill, local memory, a serialized wgmma or an ignored setmaxnreg
# is an error. Multiplies and adds fuse only where the source says so, as on the host; exact
# division would be a subroutine call, which costs registers.
set(kernel_list "")
set(images "")
foreach(kernel couriers decode delta_chunks delta_recur delta_scan dispatch gemm gemm_experts
               gemm_fp8 gemm_linked general general_heads integer_gemm latent_decode latent_prefill
               latent_rows low_rank ops ops_peers ops_plan peers prefill route rows sample store_kv)
  set(image "${CMAKE_CURRENT_BINARY_DIR}/${kernel}.fatbin")
  add_custom_command(
    OUTPUT "${image}"
    COMMAND "${CMAKE_COMMAND}" "-DIMAGE=${image}" "-DCACHE_DIR=${WARPLOOM_CACHE}/kernels"
            "-DSOURCES=${PROJECT_SOURCE_DIR}/src"
            -P "${CMAKE_CURRENT_SOURCE_DIR}/compile_kernel.cmake" --
            "${nvcc}" -std=c++20 -gencode=arch=compute_90a,code=sm_90a -fmad=false
            -prec-div=false ${variants}
            --expt-relaxed-constexpr -Xfatbin=-compress-all -Werror=all-warnings
            -Xptxas=-warn-spills,-warn-lmem-usage "-I${PROJECT_SOURCE_DIR}/src"
            "${CMAKE_CURRENT_SOURCE_DIR}/kernels/${kernel}.cu"
    DEPENDS kernels/${kernel}.cu
    DEPFILE "${image}.d"
    COMMENT "Compiling GPU kernels: ${kernel}.cu"
    VERBATIM)
  string(APPEND kernel_list " X(${kernel})")
  list(APPEND images "${image}")
endforeach()

set(constants_section .rodata)
if(WIN32)
  set(constants_section [[.rdata, "dr"]])
endif()
configure_file(kernel_images.cpp.in kernel_images.cpp @ONLY)
set(embedded "${CMAKE_CURRENT_BINARY_DIR}/kernel_images.cpp")
set_source_files_properties("${embedded}" PROPERTIES OBJECT_DEPENDS "${images}")

warploom_library(cuda
  SOURCES adapter_image.cpp adapters.cpp attention.cpp attention_plan.cpp cache_port.cpp
          buffers.cpp sizer.cpp weight_layout.cpp
          collectives.cpp cuda_backend.cpp delta_rules.cpp driver.cpp experts.cpp gemm.cpp
          gemm_plan.cpp gpu.cpp integer_gemm.cpp integer_image.cpp
          item_dealer.cpp latent_attention.cpp matrices.cpp nccl_group.cpp outbox.cpp peer_group.cpp
          region.cpp replica_rows.cpp split_rows.cpp step_queue.cpp stream.cpp tensor_map.cpp
          transfers.cpp weights.cpp
          ops/arena.cpp ops/attention.cpp ops/call.cpp ops/exchange.cpp ops/linked_products.cpp
          ops/operands.cpp ops/products.cpp ops/regions.cpp ops/rows.cpp ops/run.cpp ops/staging.cpp
          "${embedded}"
  USES backend)
target_include_directories(warploom_cuda SYSTEM PRIVATE "${cuda_include}")

# For the kernel benchmarks, which go beneath the Backend interface.
add_library(warploom_cuda_internals INTERFACE)
target_include_directories(warploom_cuda_internals SYSTEM INTERFACE "${cuda_include}")
target_link_libraries(warploom_cuda_internals INTERFACE warploom_cuda)
