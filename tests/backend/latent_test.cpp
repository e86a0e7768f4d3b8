// Latent attention. A GPU has one form for generated rows and another for a prompt's, so each has a
// suite that gives the other no work, and a third suite mixes them.
#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "backend/codes.h"
#include "backend/latent_runner.h"
#include "backend/rig.h"
#include "base/error.h"

namespace warploom {
namespace {

constexpr LatentShape kDeepSeek{.rank = 512, .rotary = 64, .plain = 128, .value = 128};

// The last `rows` of a sequence, in one step.
LatentSequence generated(int length, int rows = 1, int text = 0) {
  return {.length = length, .first = length - rows, .text = text};
}

LatentSequence prompt(int length, int first = 0, int text = 0) {
  return {.length = length, .prompt = length, .first = first, .text = text};
}

LatentSequence in_chunks(LatentSequence sequence, std::vector<int> chunks) {
  sequence.chunks = std::move(chunks);
  return sequence;
}

// It takes every page before its first row's from the first sequence.
LatentSequence sharing(LatentSequence sequence) {
  sequence.shared_pages = sequence.first / kPageTokens;
  return sequence;
}

class LatentTest : public LargeBackendTest {
 protected:
  // A GPU takes DeepSeek's sizes alone. On a CPU those take long, and have no tails.
  static LatentSetup with_heads(int heads) {
    return {heads, GetParam().cuda ? kDeepSeek : LatentShape{42, 6, 22, 18}};
  }

  // A length that reaches past several of the GPU's segments, cut down for a CPU.
  static int far(int length) { return GetParam().cuda ? length : length / 16; }

  static void expect_reference(const LatentSetup& setup, const LatentRunner& runner,
                               const LatentSequences& sequences,
                               const std::vector<std::vector<float>>& results) {
    const auto [rank, rotary, plain, value] = setup.shape;
    std::map<int, int> lengths;  // By text.
    double work = 0;
    for (const LatentSequence& sequence : sequences) {
      lengths[sequence.text] = std::max(lengths[sequence.text], sequence.length);
      const double keys = (sequence.first + sequence.length) / 2.0;
      work += 1.0 * (sequence.length - sequence.first) * setup.heads *
              (keys * (2 * rank + rotary) + rank * (plain + value));
    }
    std::map<int, std::vector<double>> caches;
    for (const auto& [text, length] : lengths) caches[text] = runner.cached(text, length);
    // A sample goes through all heads, and through all places in a tile of rows.
    int stride = static_cast<int>(work / reference_budget()) + 1;
    while (std::gcd(stride, 2 * setup.heads) > 1) ++stride;

    // The latent, the rotated keys and queries, two projections, the weights and the result may
    // each be rounded.
    ErrorBound bound(7 * rounding());
    for (size_t i = 0; i < sequences.size(); ++i) {
      const LatentSequence& sequence = sequences[i];
      EXPECT_TRUE(all_finite(results[i], setup.out_cols()))
          << "sequence " << i << ", whose row 0 is position " << sequence.first;
      const int last = (sequence.length - sequence.first) * setup.heads - 1;
      for (int at = last - static_cast<int>(i) % std::min(stride, setup.heads); at >= 0;
           at -= stride) {
        const int position = sequence.first + at / setup.heads;
        const int head = at % setup.heads;
        bound.add(fmt::format("sequence {}, {} position {}, head {}", i,
                              position < sequence.prompt ? "given" : "generated", position, head),
                  rows_of(results[i], value, at),
                  runner.reference(caches[sequence.text], sequence.text, position, head));
      }
    }
    EXPECT_TRUE(bound.holds());
  }

  static void check(const LatentSetup& setup, const LatentSequences& sequences) {
    LatentRunner runner(setup, sequences);
    expect_reference(setup, runner, sequences, runner.attend(sequences));
  }

  static void check(int heads, const LatentSequences& sequences) {
    check(with_heads(heads), sequences);
  }

  // Holds each sequence of the batch against `whole`, which is alone and has all their rows.
  static void check_bits(int heads, const LatentSequence& whole, const LatentSequences& batch) {
    const LatentSetup setup = with_heads(heads);
    const int cols = setup.out_cols();
    const std::vector<float> expected = LatentRunner(setup, {whole}).attend({whole})[0];
    const auto results = LatentRunner(setup, batch).attend(batch);
    for (size_t i = 0; i < batch.size(); ++i) {
      const int first = batch[i].first;
      ASSERT_TRUE(same_bits(
          results[i], rows_of(expected, cols, first - whole.first, batch[i].length - first), cols))
          << "sequence " << i << ", whose row 0 is position " << first;
    }
  }

  static void check_codes(const LatentSequences& sequences) {
    LatentSetup setup = with_heads(3);
    const auto plain = LatentRunner(setup, sequences).attend(sequences);
    for (const Quantization reader : quantizations()) {
      setup.reader = reader;
      LatentRunner runner(setup, sequences);
      const auto results = runner.attend(sequences);
      for (size_t i = 0; i < sequences.size(); ++i) {
        EXPECT_TRUE(
            holds_codes_of(results[i], plain[i], setup.out_cols(), runner.codes(), rounding()))
            << "sequence " << i;
      }
    }
  }

  // `count` sequences of one text, each a token shorter than the one before, that share its pages.
  static LatentSequences crowd(int count, int length, int rows) {
    LatentSequences sequences{generated(length, rows)};
    for (int i = 1; i < count; ++i) sequences.push_back(sharing(generated(length - i, rows)));
    return sequences;
  }

  // Contexts that end on both sides of a page's end.
  static LatentSequences short_contexts(int rows) {
    LatentSequences sequences;
    for (const int length : {rows, rows + 1, 17, 63, 64, 65, 128, 129, 200}) {
      sequences.push_back(generated(length, rows, static_cast<int>(sequences.size())));
    }
    return sequences;
  }
};

class LatentDecodeTest : public LatentTest {};

TEST_P(LatentDecodeTest, AttendsToItselfAlone) { check(16, {generated(1)}); }
TEST_P(LatentDecodeTest, AttendsToOnePage) { check(16, {generated(kPageTokens)}); }
TEST_P(LatentDecodeTest, AttendsToSeveralPages) { check(16, {generated(300)}); }

TEST_P(LatentDecodeTest, TakesOneTokenOf16Heads) { check(16, short_contexts(1)); }
TEST_P(LatentDecodeTest, TakesOneTokenOf32Heads) { check(32, short_contexts(1)); }
TEST_P(LatentDecodeTest, TakesOneTokenOf128Heads) { check(128, short_contexts(1)); }
TEST_P(LatentDecodeTest, TakesOneTokenOf5Heads) { check(5, short_contexts(1)); }
TEST_P(LatentDecodeTest, TakesOneTokenOf67Heads) { check(67, short_contexts(1)); }
TEST_P(LatentDecodeTest, TakesTwoTokensOf16Heads) { check(16, short_contexts(2)); }
TEST_P(LatentDecodeTest, TakesTwoTokensOf32Heads) { check(32, short_contexts(2)); }
TEST_P(LatentDecodeTest, TakesTwoTokensOf128Heads) { check(128, short_contexts(2)); }
TEST_P(LatentDecodeTest, TakesSevenTokensOf16Heads) { check(16, short_contexts(7)); }
TEST_P(LatentDecodeTest, TakesFifteenTokensOf5Heads) { check(5, short_contexts(15)); }
TEST_P(LatentDecodeTest, TakesHundredsOfTokens) { check(16, {generated(333, 333)}); }

// With few sequences, a GPU splits each by segment.
TEST_P(LatentDecodeTest, SplitsALongContextOf16Heads) { check(16, {generated(far(5000))}); }
TEST_P(LatentDecodeTest, SplitsALongContextOf128Heads) { check(128, {generated(far(5000))}); }
TEST_P(LatentDecodeTest, SplitsALongContextOfOneHead) { check(1, {generated(5000)}); }

TEST_P(LatentDecodeTest, SplitsAtTheEndOfASegment) {
  for (const int heads : {32, 64}) {
    SCOPED_TRACE(fmt::format("{} heads", heads));
    check(heads, {generated(far(2048) + 1), generated(far(2048), 1, 1),
                  generated(far(2048) + 1, 2, 2), generated(9, 1, 3)});
  }
}

// With many, a block goes through all segments of one, and then takes another.
TEST_P(LatentDecodeTest, TakesManyLongContextsOf16Heads) {
  check(16, crowd(far(400), far(3200), 1));
}

TEST_P(LatentDecodeTest, TakesManyLongContextsOf128Heads) {
  check(128, crowd(far(128), far(4200), 2));
}

TEST_P(LatentDecodeTest, FollowsScoresThatClimb) {
  LatentSetup setup = with_heads(8);
  setup.climbs = true;
  check(setup, {generated(far(5000)), generated(far(2300), 3, 1), generated(470, 40, 2)});
}

TEST_P(LatentDecodeTest, ReadsColumnsOfOneMatrix) {
  LatentSetup setup = with_heads(16);
  setup.stacked = true;
  check(setup, short_contexts(2));
}

TEST_P(LatentDecodeTest, ReadsAPageThatAnotherRowOfTheStepEnds) {
  check(16, {generated(kPageTokens), sharing(generated(kPageTokens + 1))});
}

TEST_P(LatentDecodeTest, QuantizesForItsReader) {
  check_codes({generated(70, 5), generated(far(2500))});
}

TEST_P(LatentDecodeTest, KeepsItsBitsWithAnyNumberOfTokens) {
  const LatentSequence whole = generated(150, 150);
  for (const int heads : {16, 5}) {
    SCOPED_TRACE(fmt::format("{} heads", heads));
    check_bits(heads, whole, {in_chunks(whole, {1}), in_chunks(whole, {2, 1, 7, 64, 3})});
  }
}

// Positions on both sides of a segment's end, in a crowd and then each step's rows alone.
TEST_P(LatentDecodeTest, KeepsTheBitsOf16HeadsSplitOrNot) {
  const int length = far(3072) + 20;
  check_bits(16, in_chunks(generated(length, far(400)), {1}), crowd(far(400), length, 1));
}

TEST_P(LatentDecodeTest, KeepsTheBitsOf128HeadsSplitOrNot) {
  const int length = far(4096) + 4;
  check_bits(128, in_chunks(generated(length, far(128) + 1), {1}), crowd(far(128), length, 2));
}

// With a few less than a GPU has blocks, one takes a row's first segments, and others the rest.
TEST_P(LatentDecodeTest, KeepsItsBitsWhenItSplitsOffTheEnd) {
  const int length = far(3072) + 20;
  check_bits(16, in_chunks(generated(length, far(100)), {1}), crowd(far(100), length, 1));
  const int longer = far(6144) + 60;
  check_bits(128, in_chunks(generated(longer, far(50)), {1}), crowd(far(50), longer, 1));
}

TEST_P(LatentDecodeTest, KeepsItsBitsWhenFreeBlocksTakeTheRest) {
  const int length = far(5120) + 100;
  check_bits(16, in_chunks(generated(length, far(120)), {1}), crowd(far(120), length, 1));
}

// On a GPU, five blocks take each item, and then four pairs.
TEST_P(LatentDecodeTest, TakesHundredsOfHeads) {
  for (const int heads : {320, 512}) check(heads, {generated(far(2100)), generated(70, 2, 1)});
}

class LatentPrefillTest : public LatentTest {};

TEST_P(LatentPrefillTest, AttendsToItselfAlone) { check(16, {prompt(1)}); }
TEST_P(LatentPrefillTest, AttendsWithinAPage) { check(16, {prompt(37)}); }
TEST_P(LatentPrefillTest, Takes16Heads) { check(16, {prompt(300)}); }
TEST_P(LatentPrefillTest, Takes32Heads) { check(32, {prompt(129)}); }
TEST_P(LatentPrefillTest, Takes128Heads) { check(128, {prompt(140)}); }
TEST_P(LatentPrefillTest, Takes5Heads) { check(5, {prompt(256)}); }
TEST_P(LatentPrefillTest, Takes21Heads) { check(21, {prompt(70)}); }
TEST_P(LatentPrefillTest, TakesALongPrompt) { check(3, {prompt(far(5000))}); }

TEST_P(LatentPrefillTest, TakesSeveralPrompts) {
  check(16, {prompt(65), prompt(1, 0, 1), prompt(200, 0, 2), prompt(64, 0, 3), prompt(2, 0, 4)});
}

TEST_P(LatentPrefillTest, TakesAPromptInChunks) {
  check(16, {in_chunks(prompt(400), {100, 1, 27, 130, 64})});
}

TEST_P(LatentPrefillTest, ContinuesALongContextOf16Heads) {
  check(16, {prompt(far(5000), far(4850)), prompt(far(1500), far(1500) - 1, 1)});
}

TEST_P(LatentPrefillTest, ContinuesALongContextOf128Heads) {
  check(128, {prompt(far(5000), far(4930))});
}

TEST_P(LatentPrefillTest, FollowsScoresThatClimb) {
  LatentSetup setup = with_heads(4);
  setup.climbs = true;
  check(setup, {prompt(std::max(500, far(1500)))});
}

TEST_P(LatentPrefillTest, ReadsColumnsOfOneMatrix) {
  LatentSetup setup = with_heads(16);
  setup.stacked = true;
  check(setup, {prompt(150)});
}

TEST_P(LatentPrefillTest, ReadsPagesThatAnotherSequenceOfTheStepFills) {
  check(16, {prompt(150), sharing(prompt(170, 2 * kPageTokens))});
}

TEST_P(LatentPrefillTest, QuantizesForItsReader) { check_codes({prompt(150), prompt(3)}); }

TEST_P(LatentPrefillTest, KeepsItsBitsInChunks) {
  const int length = std::max(300, far(1300));
  const LatentSequence whole = prompt(length);
  check_bits(3, whole,
             {in_chunks(whole, {length / 4, 1, 1, 3}), in_chunks(whole, {1, 63, 1, 1, 200}),
              in_chunks(prompt(length - 9), {7, 128, 57, 64})});
}

TEST_P(LatentPrefillTest, KeepsItsBitsAfterAPrefixHit) {
  check_bits(16, prompt(260),
             {prompt(200, 199), sharing(prompt(260, 192)), sharing(prompt(65, 64))});
}

class LatentMixedTest : public LatentTest {
 protected:
  // Generated rows lie before, between and after those of prompts.
  static LatentSequences mixture() {
    return {generated(far(2500)), prompt(150, 0, 1), generated(70, 2, 2),
            prompt(200, 190, 3),  prompt(1, 0, 4),   generated(1, 1, 5)};
  }
};

TEST_P(LatentMixedTest, MixesPromptsAndGeneratedRowsOf16Heads) { check(16, mixture()); }
TEST_P(LatentMixedTest, MixesPromptsAndGeneratedRowsOf128Heads) { check(128, mixture()); }
TEST_P(LatentMixedTest, MixesPromptsAndGeneratedRowsOf5Heads) { check(5, mixture()); }

TEST_P(LatentMixedTest, GeneratesAfterItsPrompt) {
  check(16, {{.length = 140, .prompt = 120, .chunks = {120, 1, 1, 1, 2, 15}}});
}

// As after a preemption.
TEST_P(LatentMixedTest, TakesBothKindsOfRowFromOneSequence) {
  check(16, {{.length = 200, .prompt = 90}, {.length = 66, .prompt = 65, .first = 64, .text = 1}});
}

TEST_P(LatentMixedTest, QuantizesForItsReader) { check_codes(mixture()); }

TEST_P(LatentMixedTest, KeepsItsBitsWhereverTheStepsEnd) {
  const LatentSequence whole{.length = 200, .prompt = 131};
  check_bits(16, whole,
             {in_chunks(whole, {131, 1, 1, 1, 66}), in_chunks(whole, {1, 64, 65, 2, 3}),
              in_chunks(whole, {50})});
}

TEST_P(LatentMixedTest, TakesTheSizesOfDeepSeek) {
  check({2, kDeepSeek}, {{.length = 70, .prompt = 66, .chunks = {66, 1, 3}}});
}

TEST_P(LatentMixedTest, RefusesAnFp8Cache) {
  EXPECT_THROW(make_backend({1, 1, 1, 1}, {1, 1, 576, kDeepSeek}, 64, 16, true), InputError);
}

INSTANTIATE_FOR_ALL_TARGETS(LatentDecodeTest);
INSTANTIATE_FOR_ALL_TARGETS(LatentPrefillTest);
INSTANTIATE_FOR_ALL_TARGETS(LatentMixedTest);

}  // namespace
}  // namespace warploom
