// AMX's instructions, on eight registers of 16 rows of 64 bytes. In assembly, as the intrinsics of
// GCC 12 do not tell the compiler which memory they read.
#pragma once

#include <cstddef>
#include <cstdint>

namespace warploom::cpu::WARPLOOM_ISA::amx {

inline constexpr int kRows = 16;
inline constexpr int kRowBytes = 64;

// Each thread must, before any other instruction.
inline void configure() {
  struct alignas(64) Shapes {
    uint8_t palette[16] = {1};
    uint16_t row_bytes[16] = {kRowBytes, kRowBytes, kRowBytes, kRowBytes,
                              kRowBytes, kRowBytes, kRowBytes, kRowBytes};
    uint8_t rows[16] = {kRows, kRows, kRows, kRows, kRows, kRows, kRows, kRows};
  };
  static constexpr Shapes kShapes;
  asm volatile("ldtilecfg %0" : : "m"(kShapes));
}

// Spares the system saving the registers whenever it switches threads.
inline void release() { asm volatile("tilerelease"); }

template <int kTile>
void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
void load(const void* from, ptrdiff_t stride_bytes) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0"
               :
               : "i"(kTile), "r"(from), "r"(stride_bytes)
               : "memory");
}

template <int kTile>
void store(void* to, ptrdiff_t stride_bytes) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)"
               :
               : "i"(kTile), "r"(to), "r"(stride_bytes)
               : "memory");
}

// sums [16, 16] of float += left [16, 32] x right [16][16][2]
template <int kSums, int kLeft, int kRight>
void multiply_bfloat16() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

// sums [16, 16] of int32 += signed left [16, 64] x unsigned right [16][16][4]
template <int kSums, int kLeft, int kRight>
void multiply_int8() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

}  // namespace warploom::cpu::WARPLOOM_ISA::amx
