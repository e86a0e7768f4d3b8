#include "attention.h"

#include <thread>

#include "checkpoint/noise.h"
#include "cuda/cuda_backend.h"
#include "timing.h"

namespace warploom::cuda {
namespace {

constexpr int kHeads = 32;
constexpr int kLayers = 32;
constexpr KvShape kCache{.kv_heads = 8, .head_dim = 128};

// With a deviation of 1. Zeros would draw less power, and so run faster.
std::vector<float> noise(int rows, int cols) {
  std::vector<float> values(static_cast<size_t>(rows) * cols);
  noise_matrix("qkv", rows, cols).read(0, rows, DType::kFloat32, values.data());
  for (float& value : values) value /= kNoiseDeviation;
  return values;
}

}  // namespace

void add_sequence(Step& step, int length, int rows, int first_page) {
  step.sequences.push_back({static_cast<int>(step.sequences.size()),
                            static_cast<int>(step.tokens.size()), rows, length - rows,
                            static_cast<int>(step.pages.size())});
  for (int i = 0; i < ceil_div(length, kPageTokens); ++i) step.pages.push_back(first_page + i);
  step.tokens.resize(step.tokens.size() + rows);
}

AttentionTime time_attention(const AttentionCase& test) {
  Step timed;
  std::vector<Step> prompts;
  double tokens = 0;
  double pairs = 0;
  for (const int length : test.lengths) {
    const auto first_page = static_cast<int>(timed.pages.size());
    add_sequence(timed, length, test.decode ? 1 : length, first_page);
    if (test.decode) add_sequence(prompts.emplace_back(), length, length, first_page);
    tokens += length;
    pairs += test.decode ? length : 0.5 * length * length;
  }

  const auto batch = static_cast<int>(test.lengths.size());
  const int longest = std::ranges::max(test.lengths);
  const int rows = std::max(static_cast<int>(timed.tokens.size()), longest);
  const BackendOptions options{.float8_cache = test.float8_cache,
                               .limits = {batch, rows, batch, longest},
                               .cache = {kLayers, kCache.kv_heads, kCache.head_dim},
                               .query_heads = kHeads,
                               .vocabulary = 1};
  const auto backend = make_cuda_backend(options);
  const int cols = (kHeads + 2 * kCache.kv_heads) * kCache.head_dim;
  const Matrix qkv = backend->allocate(Rows::kTokens, cols, Role::kHidden);
  const Matrix angles = backend->allocate(Rows::kTokens, kCache.head_dim, Role::kFloat32);
  const Matrix out = backend->allocate(Rows::kTokens, kHeads * kCache.head_dim, Role::kLinearInput);
  const Rotary rotary{backend->pack_floats(noise(1, kCache.head_dim / 2))};
  backend->start(static_cast<int>(timed.pages.size()), [&] {
    backend->rotary_angles(rotary, angles);
    for (int layer = 0; layer < kLayers; ++layer) {
      backend->attention({layer, 0.088F}, qkv, &angles, out);
    }
  });
  backend->write(qkv, noise(rows, cols));

  for (const Step& prompt : prompts) {
    backend->submit(prompt);
    backend->wait();
  }
  // The prompts leave the GPU at its power limit, and its clock is slow to recover.
  std::this_thread::sleep_for(std::chrono::milliseconds(500));
  const double seconds = median_seconds(7, *backend, timed) / kLayers;
  const double token_bytes =
      static_cast<double>(options.cache.layer_bytes(kCache, options.cache_dtype())) / kPageTokens;
  return {seconds, tokens * token_bytes / seconds / 1e9,
          pairs * 4 * kHeads * kCache.head_dim / seconds / 1e12};
}

}  // namespace warploom::cuda
