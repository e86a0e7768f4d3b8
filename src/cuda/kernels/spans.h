// Which rows go with which expert. Rows that no span covers are not written.
#pragma once

#include <cstdint>

namespace warploom::cuda {

inline constexpr int kSpanAlignment = 4;  // Their FP8 scales are copied 16 bytes at a time.
inline constexpr int kScaleSlack = 16;    // A tile copies so many rows' scales from a span's first.

// Some of one expert's rows: at least one, and no more than a product's tile takes.
struct alignas(16) Span {
  int32_t expert;
  int32_t first_row;  // A multiple of kSpanAlignment.
  int32_t end_row;
};

struct SpanCounts {
  int32_t spans;
  int32_t end_row;  // No span goes past it.
};

}  // namespace warploom::cuda
