#include "attention.h"

#include <fmt/format.h>

#include <thread>

#include "checkpoint/noise.h"
#include "cuda/cuda_backend.h"
#include "timing.h"

namespace warploom::cuda {
namespace {

constexpr int kLayers = 32;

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
  const BackendOptions options{.dtype = bench_dtype(),
                               .float8_cache = test.float8_cache,
                               .limits = {batch, rows, batch, longest},
                               .cache = {kLayers, test.cache.kv_heads, test.cache.head_dim},
                               .query_heads = test.query_heads,
                               .vocabulary = 1};
  const auto backend = make_cuda_backend(options);
  const int cols = (test.query_heads + 2 * test.cache.kv_heads) * test.cache.head_dim;
  const Matrix qkv = backend->allocate(Rows::kTokens, cols, Role::kHidden);
  const Matrix angles = backend->allocate(Rows::kTokens, test.cache.head_dim, Role::kFloat32);
  const Matrix out =
      backend->allocate(Rows::kTokens, test.query_heads * test.cache.head_dim, Role::kLinearInput);
  const Rotary rotary{backend->pack_floats(noise(1, test.cache.head_dim / 2))};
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
      static_cast<double>(options.cache.layer_bytes(test.cache, options.cache_dtype())) /
      kPageTokens;
  return {seconds, tokens * token_bytes / seconds / 1e9,
          pairs * 4 * test.query_heads * test.cache.head_dim / seconds / 1e12};
}

void print_head_sizes() {
  // Those of Phi-3-mini, Gemma 3 4B, and the global layers of Gemma 4.
  for (const auto& [heads, cache] :
       {std::pair{32, KvShape{32, 96}}, {8, {4, 256}}, {16, {2, 512}}}) {
    for (const bool float8 : {false, true}) {
      const auto print = [&](int batch, int length, bool decode) {
        const AttentionTime time =
            time_attention({std::vector(batch, length), decode, float8, heads, cache});
        fmt::print(
            "{:2} / {:2} heads of {:3}  {:7} {:2} x {:4}  {:4} cache  {:8.2f} us {:5.0f} GB/s "
            "{:4.0f} TFLOP/s\n",
            heads, cache.kv_heads, cache.head_dim, decode ? "decode" : "prefill", batch, length,
            float8 ? "fp8" : "bf16", time.seconds * 1e6, time.gigabytes_s, time.teraflop_s);
      };
      print(1, 1024, true);
      print(1, 8192, true);
      print(32, 2048, true);
      print(2, 4096, false);
    }
  }
}

}  // namespace warploom::cuda
