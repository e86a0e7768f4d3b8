// Describes the transfers of kernels/couriers.h, which a Product or `launch_carry` then makes.
#pragma once

#include <span>

#include "backend/backend.h"
#include "cuda/kernels/couriers.h"
#include "cuda/stream.h"

namespace warploom::cuda {

// Fills `x` from each member's matrix, all in its form. Any scales are fetched at once. `rows` is
// in device memory.
Transfer begin_gather(Stream& stream, const Link& link, const int32_t* rows, const Matrix& x,
                      std::span<const Matrix> from, const Manifest& manifest = {});

// The room for the others' parts of a member's rows: one slot for each member, in their order.
struct Slots {
  std::byte* data;
  size_t bytes_each;

  static size_t bytes_for_each(const Matrix& partial, int members) {
    return size_of(partial.dtype) * partial.stride * ceil_div(partial.rows, members);
  }
  std::byte* of(int member) const { return data + bytes_each * member; }
};

// Sends the rows of `partial` to their owners' slots.
Transfer scatter_of(const Link& link, const int32_t* rows, const Matrix& partial,
                    std::span<const Slots> slots);
// The same, but of the tokens' sums of the experts' `results`, plus `partial` if it `adds`.
Transfer with_sums(Transfer scatter, const Matrix& results, const Manifest& manifest, bool adds);

// The `sum_own_rows` of kernels/peers.h. Without a `partial`, it only normalizes.
void launch_sum_own_rows(Stream& stream, const PeerLinks& links, int blocks, const Slots& slots,
                         const Matrix* partial, const NormParams& norm, DType dtype);

// The `add_parts` of kernels/peers.h, on so many bytes of each.
void launch_add_parts(Stream& stream, std::span<const void* const> parts, DType dtype, size_t bytes,
                      void* to, bool adds);

void launch_carry(Stream& stream, const Transfer& transfer);

}  // namespace warploom::cuda
