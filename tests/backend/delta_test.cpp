// On the GPU, DeltaRecurrentTest runs only delta_recur, DeltaChunkedTest the three kernels of the
// chunked form, and DeltaMixedTest what passes between them.
#include <fmt/format.h>

#include <algorithm>

#include "backend/codes.h"
#include "backend/delta_runner.h"
#include "backend/rig.h"
#include "base/error.h"

namespace warploom {
namespace {

constexpr DeltaShape heads(int key_heads, int group, bool by_key_heads = false) {
  return {key_heads, key_heads * group, 128, 128, 4, by_key_heads};
}

// It keeps all its rows, and goes on in the same state.
DeltaPiece piece(int first, int rows, int prompt, StateId state = 0, int text = 0) {
  return {text, first, rows, prompt, {first == 0 ? kNoState : state, {state, rows}}};
}

DeltaPiece from_state(StateId from, DeltaPiece rest) {
  rest.use.from = from;
  return rest;
}

class DeltaTest : public LargeBackendTest {
 protected:
  static int on_gpu(int there, int elsewhere) { return GetParam().cuda ? there : elsewhere; }

  // The GPU's chunks round their operands to FP16 in every dtype. On these inputs that costs a head
  // two roundings on average, and up to nine in a row where its memories nearly cancel.
  static double bound(bool has_prompt) {
    return 1.25 * rounding() + (GetParam().cuda && has_prompt ? 12 * 0x1p-11 : 0);
  }

  // One text's results, in steps of so many rows.
  static std::vector<float> in_steps(DeltaRunner& runner, int prompt, const std::vector<int>& steps,
                                     int text = 0) {
    std::vector<float> results;
    for (int first = 0; const int rows : steps) {
      std::ranges::copy(runner.run({piece(first, rows, prompt, 0, text)})[0],
                        std::back_inserter(results));
      first += rows;
    }
    return results;
  }

  static void check_values(const DeltaSetup& setup, int prompt, const std::vector<int>& steps) {
    SCOPED_TRACE(fmt::format("{} key heads, {} value heads, a prompt of {}", setup.shape.key_heads,
                             setup.shape.value_heads, prompt));
    DeltaRunner runner(setup);
    const std::vector<float> actual = in_steps(runner, prompt, steps);
    const size_t cols = setup.out_cols();
    const size_t rows = actual.size() / cols;
    const std::vector<double> expected = runner.reference(0, static_cast<int>(rows));
    ErrorBound errors(bound(prompt > 0));
    for (size_t row = 0; row < rows; ++row) {
      errors.add(fmt::format("row {}", row), rows_of(actual, cols, row),
                 std::span(expected).subspan(row * cols, cols));
    }
    EXPECT_TRUE(errors.holds());
  }

  static void check_shapes(int prompt, const std::vector<int>& steps) {
    for (const DeltaShape& shape :
         {heads(3, 1), heads(2, 2, true), heads(on_gpu(2, 1), 3), heads(on_gpu(2, 1), 4, true)}) {
      check_values({shape}, prompt, steps);
    }
  }

  // The first way of cutting gives the bits for the others.
  static void check_cuts(int prompt, const std::vector<std::vector<int>>& ways) {
    DeltaRunner runner(kSmall);
    const std::vector<float> expected = in_steps(runner, prompt, ways[0]);
    for (size_t way = 1; way < ways.size(); ++way) {
      const std::vector<float> actual = in_steps(runner, prompt, ways[way]);
      EXPECT_TRUE(same_bits(actual, std::span(expected).first(actual.size()), kCols))
          << "way " << way;
    }
  }

  // One step has positions [first, end), and saves both states. The text goes on from each of them
  // with the same bits, and so it does from the state that the step only read.
  static void check_saves(int prompt, int first, int end, int snapshot, int kept) {
    SCOPED_TRACE(fmt::format("a prompt of {}, saves at {} and {}", prompt, snapshot, kept));
    DeltaRunner runner(kSmall);
    const int length = end + 4;
    const std::vector<float> expected = in_steps(runner, prompt, {length});
    const auto check = [&](const DeltaPiece& rows) {
      EXPECT_TRUE(
          same_bits(runner.run({rows})[0], rows_of(expected, kCols, rows.first, rows.rows), kCols))
          << "from position " << rows.first;
    };
    if (first > 0) check(piece(0, first, prompt));
    const StateId from = first > 0 ? 0 : kNoState;
    check({0, first, end - first, prompt, {from, {1, kept - first}, {2, snapshot - first}}});
    check(piece(kept, length - kept, prompt, 1));
    check(piece(snapshot, length - snapshot, prompt, 2));
    check(piece(first, length - first, prompt));
  }

  // Each piece has the next text and state, and gets the bits that it has alone.
  static void check_together(DeltaSetup setup, std::vector<DeltaPiece> pieces) {
    setup.slots = static_cast<int>(pieces.size());
    DeltaRunner runner(setup);
    std::vector<std::vector<float>> expected;
    std::vector<DeltaPiece> next;
    for (int i = 0; DeltaPiece& each : pieces) {
      const int end = each.first + each.rows;
      each = piece(each.first, each.rows, each.prompt, i, i);
      next.push_back(piece(end, 1, each.prompt, i, i));
      expected.push_back(runner.run({piece(0, end + 1, each.prompt, setup.slots, i)})[0]);
      if (each.first > 0) runner.run({piece(0, each.first, each.prompt, i, i)});
      ++i;
    }
    for (const std::vector<DeltaPiece>& step : {pieces, next}) {
      const auto results = runner.run(step);
      for (size_t i = 0; i < step.size(); ++i) {
        const int cols = setup.out_cols();
        EXPECT_TRUE(
            same_bits(results[i], rows_of(expected[i], cols, step[i].first, step[i].rows), cols))
            << "sequence " << i << " from position " << step[i].first;
      }
    }
  }

  static constexpr DeltaSetup kSmall{heads(1, 2), 1, 384};
  static constexpr int kCols = 256;
};

class DeltaRecurrentTest : public DeltaTest {};
class DeltaChunkedTest : public DeltaTest {};
class DeltaMixedTest : public DeltaTest {};

TEST_P(DeltaRecurrentTest, MatchesTheReferenceOnTheFirstRow) { check_values(kSmall, 0, {1}); }

TEST_P(DeltaRecurrentTest, MatchesTheReferenceRowByRow) { check_shapes(0, std::vector(6, 1)); }

TEST_P(DeltaRecurrentTest, MatchesTheReferenceOverManyRows) { check_values(kSmall, 0, {150}); }

TEST_P(DeltaRecurrentTest, KeepsItsBitsInAnySteps) {
  check_cuts(0, {{45}, std::vector(12, 1), {2, 1, 16, 3, 8, 9, 6}});
}

TEST_P(DeltaRecurrentTest, ForgetsRowsThatAreNotKept) {
  DeltaRunner runner(kSmall);
  const std::vector<float> expected = in_steps(runner, 0, {50});
  for (int first = 0; const int kept : {1, 2, 16, 3, 8, 1}) {
    DeltaPiece drafts = piece(first, 16, 0);
    drafts.use.kept.rows = kept;
    EXPECT_TRUE(same_bits(runner.run({drafts})[0], rows_of(expected, kCols, first, 16), kCols))
        << "from position " << first;
    first += kept;
  }
}

TEST_P(DeltaRecurrentTest, SavesSnapshots) {
  check_saves(0, 63, 64, 64, 64);
  check_saves(0, 62, 75, 64, 70);
}

// On the GPU, blocks take several items each.
TEST_P(DeltaRecurrentTest, KeepsItsBitsInABatch) {
  std::vector<DeltaPiece> pieces(on_gpu(40, 5));
  for (int i = 0; DeltaPiece& each : pieces) each.first = i++ % 5;
  check_together({heads(on_gpu(8, 1), 2)}, pieces);
}

TEST_P(DeltaChunkedTest, MatchesTheReferenceOnTwoRows) { check_values(kSmall, 2, {2}); }

TEST_P(DeltaChunkedTest, MatchesTheReferenceInOneChunk) { check_values(kSmall, 64, {64}); }

TEST_P(DeltaChunkedTest, MatchesTheReferenceWithEveryShape) { check_shapes(70, {70}); }

TEST_P(DeltaChunkedTest, MatchesTheReferenceOverManyChunks) {
  const int length = on_gpu(1000, 200);
  check_values({heads(on_gpu(16, 1), 2), 1, length}, length, {length});
}

// With the larger inputs, v is beyond the range of FP16 in places.
TEST_P(DeltaChunkedTest, TakesLargeAndSmallValues) {
  for (const float size : {0x1p14F, 0x1p-4F}) check_values({heads(1, 2), 1, 128, size}, 100, {100});
}

TEST_P(DeltaChunkedTest, KeepsItsBitsWhenCutAtPages) {
  check_cuts(330, {{330}, {64, 64, 192, 10}, {256, 74}});
}

TEST_P(DeltaChunkedTest, KeepsItsBitsHoweverManyRowsFollow) {
  DeltaRunner runner(kSmall);
  const std::vector<float> expected = in_steps(runner, 128, {128});
  for (const int length : {2, 17, 63, 66, 104}) {
    EXPECT_TRUE(
        same_bits(in_steps(runner, length, {length}), rows_of(expected, kCols, 0, length), kCols))
        << length << " rows";
  }
}

TEST_P(DeltaMixedTest, MatchesTheReferenceAfterAPrompt) { check_shapes(5, {7, 1, 1}); }

TEST_P(DeltaMixedTest, KeepsItsBitsAfterAPreemption) {
  check_cuts(70, {{200}, {70, 1, 1, 1, 16, 111}, {64, 8, 128}});
  check_cuts(2, {{6}, {2, 1, 3}});
  check_cuts(66, {{70}, {64, 2, 1, 3}});
}

TEST_P(DeltaMixedTest, KeepsTheBitsOfAChunkOfOneRow) {
  check_values(kSmall, 65, {67});
  check_cuts(65, {{70}, {64, 1, 1, 4}, {65, 5}, {64, 6}});
  check_cuts(1, {{5}, {1, 1, 3}});
}

TEST_P(DeltaMixedTest, SavesAnywhere) {
  check_saves(150, 0, 150, 64, 150);
  check_saves(128, 64, 135, 128, 128);
  check_saves(129, 64, 132, 128, 129);
  check_saves(70, 64, 140, 128, 133);
}

TEST_P(DeltaMixedTest, GoesOnFromACopiedState) {
  DeltaRunner runner({heads(2, 2)});
  const std::vector<float> expected = in_steps(runner, 70, {73});
  runner.run({piece(0, 64, 70)});
  runner.copy_state(0, 1);
  const auto results = runner.run({from_state(1, piece(64, 9, 70, 2))});
  EXPECT_TRUE(same_bits(results[0], rows_of(expected, 512, 64, 9), 512));
}

TEST_P(DeltaMixedTest, KeepsItsBitsInABatch) {
  std::vector pieces{piece(3, 1, 2),    piece(0, 70, 70), piece(64, 1, 65), piece(0, 1, 1),
                     piece(64, 12, 67), piece(5, 4, 3),   piece(0, 64, 64), piece(0, 2, 2)};
  // On the GPU, chunks then come from beyond a warp's count of sequences.
  pieces.insert(pieces.begin() + 2, on_gpu(33, 1), piece(2, 1, 0));
  check_together({heads(on_gpu(16, 1), 2)}, pieces);
}

TEST_P(DeltaMixedTest, QuantizesForItsReader) {
  DeltaSetup setup = kSmall;
  DeltaRunner plain(setup);
  const std::vector<float> expected = in_steps(plain, 10, {12, 1});
  for (const Quantization reader : quantizations()) {
    setup.reader = reader;
    DeltaRunner runner(setup);
    EXPECT_TRUE(
        holds_codes_of(in_steps(runner, 10, {12, 1}), expected, kCols, runner.codes(), rounding()));
  }
}

TEST_P(DeltaMixedTest, RunsOtherShapesOnlyOnTheCpu) {
  for (const DeltaShape& shape : {DeltaShape{2, 4, 24, 40, 3}, heads(1, 5)}) {
    if (GetParam().cuda) {
      EXPECT_THROW(DeltaRunner({shape}), InputError);
    } else {
      check_values({shape}, 5, {7, 1});
    }
  }
}

INSTANTIATE_FOR_ALL_TARGETS(DeltaRecurrentTest);
INSTANTIATE_FOR_ALL_TARGETS(DeltaChunkedTest);
INSTANTIATE_FOR_ALL_TARGETS(DeltaMixedTest);

}  // namespace
}  // namespace warploom
