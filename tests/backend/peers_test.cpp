// Collectives, over many rounds of random sizes, with ranks that come late. Values are small
// integers, so every sum is exact in any dtype.
#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include "backend/ranks_rig.h"

namespace warploom {
namespace {

constexpr int kMostRows = 150;  // More than a GPU's blocks take at once.
constexpr int kWidth = 136;
constexpr int kExperts = 9;

int small_value(int round, int64_t index, int salt) {
  return static_cast<int>(mix_bits(mix_bits(round * 64 + salt) + index) % 9) - 4;
}

std::vector<float> small_values(int round, int count, int salt) {
  std::vector<float> values(count);
  for (int i = 0; i < count; ++i) values[i] = static_cast<float>(small_value(round, i, salt));
  return values;
}

std::vector<float> diagonal(int value) {
  std::vector<float> matrix(size_t{kWidth} * kWidth);
  for (int i = 0; i < kWidth; ++i) matrix[i * (kWidth + 1)] = static_cast<float>(value);
  return matrix;
}

// With an epsilon of 1.
std::vector<double> rms_normed(const std::vector<float>& matrix, int row) {
  const std::span<const float> values = rows_of(matrix, kWidth, row);
  std::vector<double> normed(values.begin(), values.end());
  const double length = std::sqrt(dot(values, normed) / kWidth + 1);
  for (double& value : normed) value /= length;
  return normed;
}

// Mostly a few, as in decode.
int rows_in(int round, int salt, int fewest) {
  const uint64_t bits = mix_bits(round * 64 + salt);
  return fewest + static_cast<int>((bits >> 8) % (bits % 8 == 0 ? kMostRows - fewest + 1 : 6));
}

// Whether GPUs of one process move rows while their products run.
enum class Overlap : uint8_t { kNever, kAlways };

class PeersTest : public RanksTest {
 protected:
  static int rounds() { return GetParam().cuda ? setting("WARPLOOM_TEST_ROUNDS", 200) : 12; }

  static void on_ranks(const Parallelism& layout, Overlap overlap,
                       const std::function<void(const Member&)>& body) {
    RanksTest::on_ranks(layout, kMostRows, {kExperts, 2}, overlap == Overlap::kAlways ? 1 : 0,
                        body);
  }

  static void check_sums(int ranks, Overlap overlap = Overlap::kNever) {
    on_ranks({.tensor = ranks}, overlap, [&](const Member& own) {
      Backend& backend = *own.backend;
      const std::vector<float> weight = diagonal(own.index + 1);
      const Linear& linear =
          backend.pack({.weight = source_of(weight, kWidth, kWidth), .adds = true});
      const Norm norm{.epsilon = 1, .weight = backend.pack_floats(std::vector<float>(kWidth, 1))};
      const Matrix in = backend.allocate(Rows::kTokens, kWidth, Role::kLinearInput);
      const Matrix residual = backend.allocate(Rows::kTokens, kWidth, Role::kHidden);
      const Matrix normed = backend.allocate(Rows::kTokens, kWidth, Role::kLinearInput);
      const Matrix fused = backend.allocate(Rows::kTokens, kWidth, Role::kHidden);
      const Matrix apart = backend.allocate(Rows::kTokens, kWidth, Role::kHidden);
      const std::vector<float> identity = diagonal(1);
      const Linear& copy = backend.pack({.weight = source_of(identity, kWidth, kWidth)});
      backend.start(4, [&] {
        backend.linear(Rows::kTokens, linear, in, residual);
        backend.linear(Rows::kTokens, linear, in, residual);
        for (const Matrix& out : {fused, apart}) {
          backend.normalize(Rows::kTokens, norm, residual, normed);
          backend.linear(Rows::kTokens, copy, normed, out);
        }
      });
      for (int round = 0; round < rounds(); ++round) {
        const int rows = rows_in(round, 0, 1);
        std::vector<float> expected = small_values(round, rows * kWidth, ranks);
        backend.write(residual, expected);
        backend.write(in, small_values(round, rows * kWidth, own.index));
        own.run(round, rows);
        for (int rank = 0; rank < ranks; ++rank) {
          for (int i = 0; i < rows * kWidth; ++i) {
            expected[i] += static_cast<float>(2 * (rank + 1) * small_value(round, i, rank));
          }
        }
        ASSERT_EQ(backend.read(residual, rows), expected) << "round " << round;
        const std::vector<float> got = backend.read(fused, rows);
        ASSERT_TRUE(same_bits(got, backend.read(apart, rows)));
        for (int row = 0; row < rows; ++row) {
          ASSERT_LE(relative_error(rows_of(got, kWidth, row), rms_normed(expected, row)),
                    rounding())
              << "round " << round;
        }
      }
    });
  }

  // Most rows choose the same two experts, which change from round to round.
  static std::array<int, 2> chosen(int round, int replica, int row) {
    const uint64_t bits = mix_bits(mix_bits(round * 64 + replica) + row);
    const uint64_t pick = bits % 4 == 0 ? bits >> 8 : mix_bits(round);
    const auto first = static_cast<int>(pick % kExperts);
    return {first, static_cast<int>((first + 1 + (pick >> 16) % (kExperts - 1)) % kExperts)};
  }

  // Expert e multiplies by e, and both choices weigh a half. So does each rank's part of it.
  static void check_experts(const Parallelism& layout, Overlap overlap = Overlap::kNever) {
    const int holders = layout.experts ? layout.ranks() : 1;
    const auto parts = static_cast<float>(layout.experts ? 1 : layout.tensor);
    on_ranks(layout, overlap, [&](const Member& own) {
      Backend& backend = *own.backend;
      const Share held = share_of(kExperts, holders, own.index % holders);
      std::vector<std::vector<float>> weights(held.count);
      std::vector<LinearSource> sources(held.count);
      for (int i = 0; i < held.count; ++i) {
        weights[i] = diagonal(held.first + i);
        sources[i].weight = source_of(weights[i], kWidth, kWidth);
      }
      const Linear& experts = backend.pack_experts(sources);
      backend.pack({.weight = sources[0].weight, .adds = true});  // As every model has.
      const Matrix logits = backend.allocate(Rows::kTokens, kExperts, Role::kFloat32);
      const Matrix in = backend.allocate(Rows::kTokens, kWidth, Role::kLinearInput);
      const Matrix routed = backend.allocate(Rows::kRouted, kWidth, Role::kLinearInput);
      const Matrix results = backend.allocate(Rows::kRouted, kWidth, Role::kHidden);
      const Matrix residual = backend.allocate(Rows::kTokens, kWidth, Role::kHidden);
      backend.start(4, [&] {
        backend.route(Rows::kTokens, {.renormalize = true}, logits);
        backend.dispatch(in, routed);
        backend.linear(Rows::kRouted, experts, routed, results);
        backend.combine(results, residual);
      });
      const int replica = own.index / layout.tensor;
      for (int round = 0; round < rounds(); ++round) {
        const auto rows_of = [&](int one) { return rows_in(round, one, layout.data > 1 ? 0 : 1); };
        int peer_rows = 0;
        for (int one = 0; one < layout.data; ++one) peer_rows = std::max(peer_rows, rows_of(one));
        const int rows = rows_of(replica);
        const std::vector<float> x = small_values(round, rows * kWidth, replica);
        std::vector<float> expected = small_values(round, rows * kWidth, 8 + replica);
        std::vector<float> scores(size_t{kExperts} * rows, -200);
        if (rows > 0) backend.write(residual, expected);
        for (int row = 0; row < rows; ++row) {
          const auto [first, second] = chosen(round, replica, row);
          scores[row * kExperts + first] = scores[row * kExperts + second] = 0;
          for (int i = row * kWidth; i < (row + 1) * kWidth; ++i) {
            expected[i] += parts * x[i] * static_cast<float>(first + second) / 2;
          }
        }
        if (rows > 0) backend.write(logits, scores);
        if (rows > 0) backend.write(in, x);
        own.run(round, rows, peer_rows);
        if (rows == 0) continue;
        ASSERT_EQ(backend.read(residual, rows), expected) << "round " << round;
      }
    });
  }
};

TEST_P(PeersTest, SumsOverTwoRanks) { check_sums(2); }
TEST_P(PeersTest, SumsOverFourRanks) { check_sums(4); }
TEST_P(PeersTest, SendsRowsToTheExpertsOfTensorRanks) { check_experts({2, 1, 1, true}); }
TEST_P(PeersTest, SendsRowsToTheExpertsOfTwoReplicas) { check_experts({1, 1, 2, true}); }
TEST_P(PeersTest, SendsRowsToTheExpertsOfFourReplicas) { check_experts({1, 1, 4, true}); }
TEST_P(PeersTest, SendsRowsToTheExpertsOfBoth) { check_experts({2, 1, 2, true}); }
TEST_P(PeersTest, OverlapsSumsOverTwoRanks) { check_sums(2, Overlap::kAlways); }
TEST_P(PeersTest, OverlapsSumsOverFourRanks) { check_sums(4, Overlap::kAlways); }
TEST_P(PeersTest, PostsRowsToPartsOfExperts) { check_experts({4}, Overlap::kAlways); }
TEST_P(PeersTest, PostsRowsToWholeExperts) { check_experts({2, 1, 2, true}, Overlap::kAlways); }

// On a GPU, a rank's columns of the wide matrix take two rounds.
TEST_P(PeersTest, SharesColumnsAndHandsRowsToTheNextStage) {
  const Parallelism layout{.tensor = 2, .pipeline = 2};
  on_ranks(layout, Overlap::kNever, [&](const Member& own) {
    Backend& backend = *own.backend;
    const bool is_first = own.index < layout.tensor;
    const Matrix residual = backend.allocate(Rows::kTokens, kWidth, Role::kHidden);
    const Matrix wide = backend.allocate(Rows::kTokens, kVocabulary, Role::kFloat32);
    backend.start(4, [&] {
      backend.share_columns(Rows::kTokens, is_first ? residual : wide);
      is_first ? backend.send_on(residual) : backend.take_over(residual);
    });
    const auto write_own = [&](const Matrix& matrix, std::vector<float> values) {
      const Share cols = columns_of(matrix.cols, layout.tensor, own.index % layout.tensor);
      for (int i = 0; i < std::ssize(values); ++i) {
        if (i % matrix.cols < cols.first || i % matrix.cols >= cols.end()) values[i] = 99;
      }
      backend.write(matrix, values);
    };
    for (int round = 0; round < rounds(); ++round) {
      const int rows = rows_in(round, 0, 1);
      const std::vector<float> narrow = small_values(round, rows * kWidth, 0);
      const std::vector<float> logits = small_values(round, std::min(rows, 2) * kVocabulary, 1);
      is_first ? write_own(residual, narrow) : write_own(wide, logits);
      own.run(round, rows);
      ASSERT_EQ(backend.read(residual, rows), narrow) << "round " << round;
      if (is_first) continue;
      ASSERT_TRUE(same_bits(backend.read(wide, std::min(rows, 2)), logits, kVocabulary));
    }
  });
}

// The CPU's collectives are the same in every dtype.
std::vector<Target> peers_targets() {
  std::vector<Target> targets = all_targets();
  std::erase_if(targets, [](const Target& target) {
    return !target.cuda && (target.instruction_set != "avx2" || target.dtype != DType::kBFloat16);
  });
  return targets;
}

INSTANTIATE_TEST_SUITE_P(On, PeersTest, testing::ValuesIn(peers_targets()), target_name);

}  // namespace
}  // namespace warploom
