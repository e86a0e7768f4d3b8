add_compile_options(${WARPLOOM_HOT_OPTIONS})
warploom_library(cpu
  SOURCES adapters.cpp collectives.cpp cpu_backend.cpp delta_rules.cpp expert_exchange.cpp
          instruction_sets.cpp matrices.cpp paged_attention.cpp products.cpp router.cpp sampler.cpp
          weights.cpp
  USES backend)

# Compiles the kernels for one instruction set. instruction_sets.cpp checks for the same features.
function(warploom_cpu_kernels name)
  add_library(warploom_cpu_${name} OBJECT kernels/table.cpp)
  target_link_libraries(warploom_cpu_${name} PRIVATE warploom_settings)
  target_compile_definitions(warploom_cpu_${name} PRIVATE WARPLOOM_ISA=${name})
  target_compile_options(warploom_cpu_${name} PRIVATE ${ARGN})
  target_sources(warploom_cpu PRIVATE $<TARGET_OBJECTS:warploom_cpu_${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # GCC's first scheduling pass lifts a tile's loads until its sums spill.
  set(neon $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  warploom_cpu_kernels(neon ${neon})
  warploom_cpu_kernels(neon_dot ${neon} -march=armv8.2-a+dotprod)
  warploom_cpu_kernels(neon_bf16 ${neon} -march=armv8.2-a+dotprod+bf16)
else()
  warploom_cpu_kernels(plain)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  warploom_cpu_kernels(avx2 ${avx2})
  warploom_cpu_kernels(avx512 ${avx512})
  warploom_cpu_kernels(avx512_bf16 ${avx512} -mavx512bf16)
endif()
