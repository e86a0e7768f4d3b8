warploom_test(base SOURCES base_test.cpp USES base)

# An inline function that wide kernels shared with other code could crash older processors. See
# src/cpu/kernels/simd.h.
foreach(isa avx2 avx512 avx512_bf16 neon_dot neon_bf16)
  if(TARGET warploom_cpu_${isa})
    add_test(NAME cpu_${isa}_shares_no_code
      COMMAND sh -c "! ${CMAKE_NM} -C \"$0\" | grep ' W ' | grep -v cpu::${isa}::"
              $<TARGET_OBJECTS:warploom_cpu_${isa}>)
  endif()
endforeach()
