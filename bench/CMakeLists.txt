if(WARPLOOM_CUDA)
  add_executable(kernel_bench kernels/attention.cpp kernels/delta.cpp
                              kernels/dispatch.cpp kernels/gemm.cpp
                              kernels/latent.cpp kernels/main.cpp kernels/overlap.cpp)
  target_link_libraries(kernel_bench PRIVATE warploom_checkpoint warploom_cuda_internals)
endif()
