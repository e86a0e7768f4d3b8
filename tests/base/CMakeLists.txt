warploom_test(base SOURCES base_test.cpp USES base)

# An inline function that wide kernels shared with other code could crash older processors. See
# src/cpu/kernels/simd.h. nm marks one W in ELF and T in COFF; with no function at all, it failed.
foreach(isa avx2 avx512 avx512_bf16 neon_dot neon_bf16)
  if(TARGET warploom_cpu_${isa})
    set(functions "${CMAKE_NM} -C \"$0\" | grep ' [TW] '")
    add_test(NAME cpu_${isa}_shares_no_code
      COMMAND sh -c "${functions} >/dev/null && ! ${functions} | grep -v cpu::${isa}::"
              $<TARGET_OBJECTS:warploom_cpu_${isa}>)
  endif()
endforeach()
