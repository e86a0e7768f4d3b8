#include "cuda/outbox.h"

#include <array>
#include <numeric>

#include "cuda/matrices.h"

namespace warploom::cuda {
namespace {

// Values, codes, scales, choices and firsts. Layers may differ in their forms, and each form needs
// its rows' padding to stay zero.
std::array<size_t, 5> parts_of(const Outbox::Size& size) {
  const Matrix tokens{.rows = size.tokens, .cols = size.width};
  std::array parts{2 * code_count(tokens), code_count(tokens), sizeof(float) * scale_count(tokens),
                   sizeof(Placed) * size.members * size.tokens * size.top_k,
                   sizeof(int32_t) * size.routed_rows};
  for (size_t& bytes : parts) bytes = round_up<size_t>(bytes, 128);
  return parts;
}

}  // namespace

size_t Outbox::bytes(const Size& size) {
  const std::array parts = parts_of(size);
  return std::reduce(parts.begin(), parts.end());
}

Outbox::Outbox(Stream& stream, const Size& size) : memory_(allocate_device(bytes(size))) {
  stream.clear(memory_.get(), bytes(size));
  const std::array parts = parts_of(size);
  const auto part = [&](int index) -> void* {
    return memory_.get() + std::reduce(parts.begin(), parts.begin() + index);
  };
  tokens_ = {.data = part(0),
             .rows = size.tokens,
             .codes = {.data = part(1), .scales = static_cast<float*>(part(2))}};
  manifest_ = {static_cast<Placed*>(part(3)), static_cast<int32_t*>(part(4)), size.tokens,
               size.top_k};
}

Matrix Outbox::in_form_of(const Matrix& routed) const {
  Matrix tokens = routed;
  tokens.data = tokens_.data;
  tokens.rows = tokens_.rows;
  if (routed.codes.data == nullptr) return tokens;
  tokens.codes.data = tokens_.codes.data;
  tokens.codes.scales = tokens_.codes.scales;
  return tokens;
}

}  // namespace warploom::cuda
