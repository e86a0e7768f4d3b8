#include "overlap.h"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <random>
#include <thread>

#include "cuda/gpu.h"
#include "cuda/matrices.h"
#include "cuda/transfers.h"
#include "timing.h"

namespace warploom::cuda {
namespace {

constexpr float kLinkNsPerByte = 1.0F / 400;
constexpr int kTurns = 5;
constexpr std::chrono::milliseconds kRest{40};

// What a rank's peers would hold.
class Peers {
 public:
  Peers(int ranks, int tokens) : ranks_(ranks), tokens_(tokens) {}

  template <typename T>
  T* hold(const std::vector<T>& values) {
    const size_t bytes = sizeof(T) * values.size();
    std::byte* memory = memory_.emplace_back(allocate_device(bytes)).get();
    stream_.upload(memory, values.data(), bytes);
    stream_.synchronize();
    return reinterpret_cast<T*>(memory);
  }

  // With the values of `like`, since zeros would let the tensor cores run faster.
  Matrix tokens_like(const Matrix& like) {
    Matrix tokens = like;
    tokens.rows = tokens_;
    const auto copy_of = [&](const void* from, size_t bytes) {
      std::byte* to = memory_.emplace_back(allocate_device(bytes)).get();
      stream_.copy({to, bytes, from, bytes, bytes, 1});
      stream_.synchronize();
      return to;
    };
    tokens.data = copy_of(like.data, size_of(like.dtype) * like.stride * tokens_);
    if (like.codes.data == nullptr) return tokens;
    tokens.codes.data = copy_of(like.codes.data, code_count(tokens));
    tokens.codes.scales = hold(std::vector<float>(scale_count(tokens), 1e-4F));
    return tokens;
  }

  // The tokens' places are a shuffle of the routed rows.
  Manifest random_manifest(int top_k) {
    std::vector<int> places(size_t{1} * tokens_ * top_k);
    std::iota(places.begin(), places.end(), 0);
    std::ranges::shuffle(places, std::mt19937(top_k));
    std::vector<Placed> choices(ranks_ * places.size());
    std::vector<int32_t> firsts(places.size(), -1);
    for (int row = 0; row < tokens_; ++row) {
      const int token = holder_of(row, tokens_, ranks_) * tokens_ + row;
      const std::span own = std::span(places).subspan(size_t{1} * row * top_k, top_k);
      for (int i = 0; i < top_k; ++i) choices[token * top_k + i] = {own[i], 0.5F};
      firsts[std::ranges::min(own)] = token;
    }
    return {hold(choices), hold(firsts), tokens_, top_k};
  }

 private:
  int ranks_;
  int tokens_;
  Stream stream_;
  std::vector<DeviceMemory> memory_;
};

}  // namespace

OverlapSeconds time_overlap(const Projection& projection, Scaling scaling, int ranks, int tokens,
                            int top_k) {
  const int rows = tokens * top_k;
  const bool gathers = projection.writer == Writer::kNorm || projection.writer == Writer::kDispatch;
  GemmBench bench(projection, scaling, rows);
  Peers peers(ranks, tokens);
  auto* ledger = reinterpret_cast<Ledger*>(peers.hold(std::vector<std::byte>(sizeof(Ledger))));
  const int32_t* token_count = peers.hold(std::vector{tokens});
  const Manifest manifest = projection.experts > 0 ? peers.random_manifest(top_k) : Manifest{};
  // Each member's rows and slot lie apart in one matrix.
  const Matrix theirs = peers.tokens_like(gathers ? bench.in() : bench.out());
  const Matrix partial = projection.experts > 0 ? peers.tokens_like(bench.out()) : bench.out();
  std::vector<Slots> slots(ranks);
  for (int member = 0; member < ranks; ++member) {
    slots[member].data =
        static_cast<std::byte*>(theirs.data) + Slots::bytes_for_each(theirs, ranks) * member;
  }

  const auto seconds = [&](float ns_per_byte, bool fuses) {
    const Link link{ranks, ranks / 2, ledger, ns_per_byte};
    return bench.seconds(rows, [&](Stream& stream, Product product) {
      Transfer transfer = gathers ? begin_gather(stream, link, product.rows, product.in,
                                                 std::vector(ranks, theirs), manifest)
                                  : scatter_of(link, token_count, partial, slots);
      if (!gathers && projection.experts > 0) {
        transfer = with_sums(transfer, product.out, manifest, false);
      }
      if (fuses) product.transfer = &transfer;
      if (!fuses && gathers) launch_carry(stream, transfer);
      launch_gemm(stream, product);
      if (!fuses && !gathers) launch_carry(stream, transfer);
    });
  };
  // In turns and with rests, or the power limit would slow whichever comes last.
  const auto rested = [](auto time) {
    std::this_thread::sleep_for(kRest);
    return time();
  };
  std::vector<double> alone, unfused, fused, without_limit;
  for (int turn = 0; turn < kTurns; ++turn) {
    alone.push_back(rested([&] { return bench.seconds(rows); }));
    unfused.push_back(rested([&] { return seconds(kLinkNsPerByte, false); }));
    fused.push_back(rested([&] { return seconds(kLinkNsPerByte, true); }));
    without_limit.push_back(rested([&] { return seconds(0, true); }));
  }
  return {median_of(alone), median_of(unfused), median_of(fused), median_of(without_limit)};
}

}  // namespace warploom::cuda
