// Warpgroup matrix products, and the layout of their results.
//
// A 64 x N result is N / 2 floats in each thread. Thread t holds rows t / 32 * 16 + t % 32 / 4 and
// 8 below it: of every 8 columns j, the pair from t % 4 * 2, as d[4j], d[4j + 1] for the upper row
// and d[4j + 2], d[4j + 3] for the lower.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/float8.h"
#include "cuda/kernels/hopper/ptx.cuh"
#include "cuda/kernels/values.cuh"

namespace warploom::cuda {

// Describes an operand in shared memory: 128-byte rows with the 128-byte swizzle, in 1,024-byte
// aligned groups of 8. A transposed operand finds its next 64 columns `block_bytes` on.
__device__ inline uint64_t describe(uint32_t address, uint32_t block_bytes = 16) {
  return (address & 0x3ffff) >> 4 | uint64_t{block_bytes >> 4} << 16 | uint64_t{1024 >> 4} << 32 |
         uint64_t{1} << 62;
}

// The same operand, `bytes` further on.
__device__ inline uint64_t offset_by(uint64_t description, uint32_t bytes) {
  return description + (bytes >> 4);
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillRunning>
__device__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// Keeps the compiler from moving uses of these registers across the calls above.
template <int kCount>
__device__ void pin(float (&values)[kCount]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

template <int kCount>
__device__ void pin(uint32_t (&values)[kCount]) {
#pragma unroll
  for (uint32_t& value : values) asm volatile("" : "+r"(value)::"memory");
}

// Inline assembly has to spell out every register. Both forms below put six other operands first.
// clang-format off
#define WL_BIND_EIGHT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                         "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define WL_NAMES_16 "%6,%7,%8,%9,%10,%11,%12,%13"
#define WL_NAMES_32 WL_NAMES_16 ",%14,%15,%16,%17,%18,%19,%20,%21"
#define WL_NAMES_48 WL_NAMES_32 ",%22,%23,%24,%25,%26,%27,%28,%29"
#define WL_NAMES_64 WL_NAMES_48 ",%30,%31,%32,%33,%34,%35,%36,%37"
#define WL_NAMES_80 WL_NAMES_64 ",%38,%39,%40,%41,%42,%43,%44,%45"
#define WL_NAMES_96 WL_NAMES_80 ",%46,%47,%48,%49,%50,%51,%52,%53"
#define WL_NAMES_112 WL_NAMES_96 ",%54,%55,%56,%57,%58,%59,%60,%61"
#define WL_NAMES_128 WL_NAMES_112 ",%62,%63,%64,%65,%66,%67,%68,%69"
#define WL_NAMES_144 WL_NAMES_128 ",%70,%71,%72,%73,%74,%75,%76,%77"
#define WL_NAMES_160 WL_NAMES_144 ",%78,%79,%80,%81,%82,%83,%84,%85"
#define WL_NAMES_176 WL_NAMES_160 ",%86,%87,%88,%89,%90,%91,%92,%93"
#define WL_NAMES_192 WL_NAMES_176 ",%94,%95,%96,%97,%98,%99,%100,%101"
#define WL_NAMES_208 WL_NAMES_192 ",%102,%103,%104,%105,%106,%107,%108,%109"
#define WL_NAMES_224 WL_NAMES_208 ",%110,%111,%112,%113,%114,%115,%116,%117"
#define WL_NAMES_240 WL_NAMES_224 ",%118,%119,%120,%121,%122,%123,%124,%125"
#define WL_NAMES_256 WL_NAMES_240 ",%126,%127,%128,%129,%130,%131,%132,%133"
#define WL_BIND_16 WL_BIND_EIGHT(0)
#define WL_BIND_32 WL_BIND_16, WL_BIND_EIGHT(8)
#define WL_BIND_48 WL_BIND_32, WL_BIND_EIGHT(16)
#define WL_BIND_64 WL_BIND_48, WL_BIND_EIGHT(24)
#define WL_BIND_80 WL_BIND_64, WL_BIND_EIGHT(32)
#define WL_BIND_96 WL_BIND_80, WL_BIND_EIGHT(40)
#define WL_BIND_112 WL_BIND_96, WL_BIND_EIGHT(48)
#define WL_BIND_128 WL_BIND_112, WL_BIND_EIGHT(56)
#define WL_BIND_144 WL_BIND_128, WL_BIND_EIGHT(64)
#define WL_BIND_160 WL_BIND_144, WL_BIND_EIGHT(72)
#define WL_BIND_176 WL_BIND_160, WL_BIND_EIGHT(80)
#define WL_BIND_192 WL_BIND_176, WL_BIND_EIGHT(88)
#define WL_BIND_208 WL_BIND_192, WL_BIND_EIGHT(96)
#define WL_BIND_224 WL_BIND_208, WL_BIND_EIGHT(104)
#define WL_BIND_240 WL_BIND_224, WL_BIND_EIGHT(112)
#define WL_BIND_256 WL_BIND_240, WL_BIND_EIGHT(120)

#define WL_WGMMA(n, form, a, tail)                                                                 \
  asm volatile("{ .reg .pred add; .reg .b64 left; setp.ne.b32 add, %5, 0; mov.b64 left, {%0, %1};" \
               "  wgmma.mma_async.sync.aligned.m64n" #n form                                       \
               "  {" WL_NAMES_##n "}, " a ", %4, add, 1, 1" tail "; }"                             \
               : "+r"(a0), "+r"(a1), "+r"(a2), "+r"(a3), "+l"(b), "+r"(add), WL_BIND_##n)
#define WL_WGMMA_IF(n, a, transposes)                       \
  if constexpr (kCount == n / 2) {                          \
    if constexpr (std::is_same_v<T, Float8>) {              \
      WL_WGMMA(n, "k32.f32.e4m3.e4m3", a, "");              \
    } else if constexpr (kIsHalf<T>) {                      \
      WL_WGMMA(n, "k16.f32.f16.f16", a, ", " transposes);   \
    } else {                                                \
      WL_WGMMA(n, "k16.f32.bf16.bf16", a, ", " transposes); \
    }                                                       \
  }
// clang-format on

// d = (add ? d : 0) + A B^T, over 32 bytes of A [64, *] and B [2 * kCount, *] in shared memory.
template <typename T, int kCount>
__device__ void multiply(float (&d)[kCount], uint64_t a, uint64_t b, int add) {
  uint32_t a0 = a, a1 = a >> 32, a2 = 0, a3 = 0;
  static_assert(kCount % 8 == 0 && kCount <= 128);
  // clang-format off
#define WL_WIDTH(n) WL_WGMMA_IF(n, "left", "0, 0")
  WL_WIDTH(16) WL_WIDTH(32) WL_WIDTH(48) WL_WIDTH(64) WL_WIDTH(80) WL_WIDTH(96) WL_WIDTH(112)
  WL_WIDTH(128) WL_WIDTH(144) WL_WIDTH(160) WL_WIDTH(176) WL_WIDTH(192) WL_WIDTH(208)
  WL_WIDTH(224) WL_WIDTH(240) WL_WIDTH(256)
  // clang-format on
}

// The same with A in four registers, laid out as 16 columns of a result, in pairs.
template <typename T, int kCount>
__device__ void multiply(float (&d)[kCount], uint32_t* a, uint64_t b, int add) {
  static_assert(kCount == 32 || kCount == 64);
  uint32_t &a0 = a[0], &a1 = a[1], &a2 = a[2], &a3 = a[3];
  WL_WGMMA_IF(64, "{%0, %1, %2, %3}", "0")
  WL_WGMMA_IF(128, "{%0, %1, %2, %3}", "0")
}

// d = (add ? d : 0) + A B, with A in registers and 16 rows of B [*, 2 * kCount] in shared memory.
template <typename T, int kCount>
__device__ void multiply_transposed(float (&d)[kCount], uint32_t* a, uint64_t b, int add) {
  static_assert(kCount == 32 || kCount == 64);
  uint32_t &a0 = a[0], &a1 = a[1], &a2 = a[2], &a3 = a[3];
  WL_WGMMA_IF(64, "{%0, %1, %2, %3}", "1")
  WL_WGMMA_IF(128, "{%0, %1, %2, %3}", "1")
}

// The same with A in shared memory.
template <typename T>
__device__ void multiply_transposed(float (&d)[64], uint64_t a, uint64_t b, int add) {
  constexpr int kCount = 64;
  uint32_t a0 = a, a1 = a >> 32, a2 = 0, a3 = 0;
  WL_WGMMA_IF(128, "left", "0, 1")
}

// Stores 16 columns of a warp's 16 result rows, as `multiply` would take them in registers. Lane l
// gives the address of the 8 columns l / 16 of row l % 16.
__device__ inline void store_matrices(uint32_t address, uint4 pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(pairs.x), "r"(pairs.y), "r"(pairs.z), "r"(pairs.w)
               : "memory");
}

// Writes one of this thread's two result rows as 16-bit values: `pair(j)` gives its packed pair of
// column group j, and groups from `cols` on are skipped. The four threads of a row trade pairs, so
// that each writes 16 bytes. The whole warp must call it.
template <int kGroups, typename T, typename Pair>
__device__ void store_row(T* row, int cols, bool adds, Pair pair) {
  const auto pair_or_zero = [&](int j) { return j < kGroups ? pair(j) : 0; };
#pragma unroll
  for (int j = 0; j < kGroups; j += 4) {
    const uint4 bits =
        transpose_quad({pair(j), pair_or_zero(j + 1), pair_or_zero(j + 2), pair_or_zero(j + 3)});
    const int col = 8 * (j + threadIdx.x % 4);
    const bool exists = col < min(cols, 8 * kGroups);
    if (exists && adds) add_packed(row + col, bits);
    if (exists && !adds) *reinterpret_cast<uint4*>(row + col) = bits;
  }
}

}  // namespace warploom::cuda
