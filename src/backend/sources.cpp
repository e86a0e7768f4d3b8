#include "backend/sources.h"

#include <algorithm>
#include <memory>
#include <utility>

namespace warploom {
namespace {

bool is_outside(const std::vector<Share>& shares, int row) {
  return std::ranges::none_of(shares, [&](const Share& share) { return share.contains(row); });
}

}  // namespace

bool LinearSource::gives_row(int row) const { return is_outside(kept_rows, row); }

bool LinearSource::gives_bias(int row) const { return is_outside(kept_biases, row); }

std::vector<Share> LinearSource::given_among(Share rows) const {
  std::vector<Share> given;
  int next = rows.first;
  const auto give_up_to = [&](int end) {
    if (next < end) given.push_back({next, end - next});
  };
  for (const Share& kept : kept_rows) {
    give_up_to(std::min(kept.first, rows.end()));
    next = std::max(next, kept.end());
  }
  give_up_to(rows.end());
  return given;
}

MatrixSource source_of(std::vector<float> values, int rows, int cols) {
  const auto owned = std::make_shared<const std::vector<float>>(std::move(values));
  const size_t width = cols;
  return {rows, cols, [owned, width](int first, int count, DType dtype, void* out) {
            convert(owned->data() + first * width, DType::kFloat32, out, dtype, count * width);
          }};
}

}  // namespace warploom
