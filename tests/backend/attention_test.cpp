#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "backend/codes.h"
#include "backend/rig.h"

namespace warploom {
namespace {

constexpr float kEpsilon = 1e-6F;
constexpr float kRotaryScale = 1.125F;

struct Shape {
  int query_heads;
  int kv_heads;
  int head_dim;
  int length;
  int window = 0;
  bool rotary = true;
  bool head_norms = false;
  bool float8_cache = false;
  // Scores start far below zero, and rise and fall by far more than they vary.
  bool climbs = false;
  bool sinks = false;
  int rotated = head_dim;
  float score_cap = 0;
  bool gated = false;
  bool value_norm = false;
  bool shares = false;  // The result comes from a layer of queries only.
  KvShape neighbour{};  // If there is one, the first layer has it, and attends to NaN.

  int query_cols() const { return (gated ? 2 : 1) * out_cols(); }
  int qkv_cols() const { return query_cols() + 2 * kv_heads * head_dim; }
  int col_of(int head) const {
    return (head + (gated ? std::min(head, query_heads) : 0)) * head_dim;
  }
  int out_cols() const { return query_heads * head_dim; }
  float scale() const { return 1 / std::sqrt(static_cast<float>(head_dim)); }
};

struct Inputs {
  std::vector<float> qkv;  // [length, qkv_cols]
  std::vector<float> frequencies;
  std::vector<float> query_norm;
  std::vector<float> key_norm;
  std::vector<float> value_norm;
  std::vector<float> sinks;
};

std::vector<double> head_of(const Shape& shape, const Inputs& inputs, int position, int head) {
  const auto raw =
      rows_of(inputs.qkv, shape.qkv_cols(), position).subspan(shape.col_of(head), shape.head_dim);
  return {raw.begin(), raw.end()};
}

void normalize(std::vector<double>& x, const std::vector<float>& weight) {
  double square = kEpsilon;
  for (const double value : x) square += value * value / static_cast<double>(x.size());
  for (size_t i = 0; i < x.size(); ++i) x[i] *= weight[i] / std::sqrt(square);
}

// One query or key head of one position, normalized and rotated.
std::vector<double> prepared(const Shape& shape, const Inputs& inputs, int position, int head) {
  std::vector<double> x = head_of(shape, inputs, position, head);
  if (shape.head_norms)
    normalize(x, head < shape.query_heads ? inputs.query_norm : inputs.key_norm);
  const int half = shape.rotated / 2;
  for (int i = 0; shape.rotary && i < half; ++i) {
    const double angle = static_cast<float>(position) * inputs.frequencies[i];
    const double low = x[i];
    x[i] = kRotaryScale * (low * std::cos(angle) - x[i + half] * std::sin(angle));
    x[i + half] = kRotaryScale * (x[i + half] * std::cos(angle) + low * std::sin(angle));
  }
  return x;
}

// Both are [length * kv_heads] of heads.
struct Cached {
  Cached(const Shape& shape, const Inputs& inputs) {
    for (int i = 0; i < shape.length * shape.kv_heads; ++i) {
      const int head = shape.query_heads + i % shape.kv_heads;
      keys.push_back(prepared(shape, inputs, i / shape.kv_heads, head));
      values.push_back(head_of(shape, inputs, i / shape.kv_heads, head + shape.kv_heads));
      if (shape.value_norm) normalize(values.back(), inputs.value_norm);
      if (!shape.float8_cache) continue;
      keys.back() = as_cached(keys.back());
      values.back() = as_cached(values.back());
    }
  }

  std::vector<std::vector<double>> keys;
  std::vector<std::vector<double>> values;
};

// The keys of the second page count `repeats` times.
std::vector<double> reference(const Shape& shape, const Inputs& inputs, const Cached& cached,
                              int position, int repeats = 1) {
  std::vector<double> out(shape.out_cols());
  const int first = shape.window == 0 ? 0 : std::max(0, position - shape.window + 1);
  for (int head = 0; head < shape.query_heads; ++head) {
    const int kv_head = head / (shape.query_heads / shape.kv_heads);
    const std::vector<double> query = prepared(shape, inputs, position, head);
    double total = shape.sinks ? std::exp(double{inputs.sinks[head]}) : 0;
    for (int key = first; key <= position; ++key) {
      double score = 0;
      for (int i = 0; i < shape.head_dim; ++i) {
        score += query[i] * cached.keys[key * shape.kv_heads + kv_head][i];
      }
      score *= shape.scale();
      if (shape.score_cap != 0) score = shape.score_cap * std::tanh(score / shape.score_cap);
      const double weight = std::exp(score) * (key / kPageTokens == 1 ? repeats : 1);
      for (int i = 0; i < shape.head_dim; ++i) {
        out[head * shape.head_dim + i] += weight * cached.values[key * shape.kv_heads + kv_head][i];
      }
      total += weight;
    }
    const auto gates = rows_of(inputs.qkv, shape.qkv_cols(), position)
                           .subspan(shape.col_of(head) + shape.head_dim);
    for (int i = 0; i < shape.head_dim; ++i) {
      out[head * shape.head_dim + i] /= total * (shape.gated ? 1 + std::exp(-double{gates[i]}) : 1);
    }
  }
  return out;
}

// Feeds copies of one sequence through the second layer of a cache that starts full of NaN.
class Runner {
 public:
  static constexpr int kSequences = 3;

  Runner(std::unique_ptr<Backend> backend, const Shape& shape, const Inputs& inputs,
         Quantization reader)
      : backend_(std::move(backend)),
        shape_(shape),
        inputs_(inputs),
        rotary_{backend_->pack_floats(inputs.frequencies), kRotaryScale},
        layer_{.layer = 1,
               .scale = shape.scale(),
               .window = shape.window,
               .score_cap = shape.score_cap,
               .gated = shape.gated},
        qkv_(backend_->allocate(Rows::kTokens, shape.qkv_cols(), Role::kHidden)),
        angles_(backend_->allocate(Rows::kTokens, shape.rotated, Role::kFloat32)),
        out_(backend_->allocate(Rows::kTokens, shape.out_cols(), Role::kLinearInput)),
        pages_each_(ceil_div(shape.length, kPageTokens)) {
    if (shape.head_norms) {
      layer_.query_norm = {Norm::Kind::kRms, kEpsilon, backend_->pack_floats(inputs.query_norm)};
      layer_.key_norm = {Norm::Kind::kRms, kEpsilon, backend_->pack_floats(inputs.key_norm)};
    }
    if (shape.value_norm) {
      layer_.value_norm = {Norm::Kind::kRms, kEpsilon, backend_->pack_floats(inputs.value_norm)};
    }
    if (shape.shares) {
      queries_ = backend_->allocate(Rows::kTokens, shape.query_cols(), Role::kHidden);
      unread_ = backend_->allocate(Rows::kTokens, shape.out_cols(), Role::kLinearInput);
    }
    if (const auto [kv_heads, head_dim] = shape.neighbour; kv_heads > 0) {
      neighbour_qkv_ = backend_->allocate(
          Rows::kTokens, (shape.query_heads + 2 * kv_heads) * head_dim, Role::kHidden);
      neighbour_out_ =
          backend_->allocate(Rows::kTokens, shape.query_heads * head_dim, Role::kLinearInput);
      poison(*backend_, neighbour_qkv_);
    }
    if (shape.sinks) layer_.sinks = backend_->pack_floats(inputs.sinks);
    out_ = backend_->input_for(pack_reader(*backend_, out_.cols, reader), out_, Writer::kAttention);
    backend_->start(kSequences * pages_each_, [this] { forward(); });
    Step step;
    for (int i = 0; i < kSequences; ++i) append(step, i, 0, pages_each_ * kPageTokens);
    poison(*backend_, qkv_);
    run(step);
  }

  // Sequence i advances by chunk_sizes[i][step], cyclically. Returns each one's whole output.
  std::vector<std::vector<float>> attend(const std::vector<std::vector<int>>& chunk_sizes) {
    std::vector<std::vector<float>> outputs(chunk_sizes.size());
    for (size_t turn = 0;; ++turn) {
      Step step;
      std::vector<float> qkv;
      for (size_t i = 0; i < outputs.size(); ++i) {
        const int done = static_cast<int>(outputs[i].size()) / out_.cols;
        const int rows =
            std::min(chunk_sizes[i][turn % chunk_sizes[i].size()], shape_.length - done);
        if (rows == 0) continue;
        append(step, static_cast<int>(i), done, rows);
        const std::span<const float> part = rows_of(inputs_.qkv, qkv_.cols, done, rows);
        qkv.insert(qkv.end(), part.begin(), part.end());
      }
      if (step.sequences.empty()) return outputs;
      write(qkv);
      backend_->write(out_, std::vector(step.tokens.size() * out_.cols, std::nanf("")));
      run(step);
      const std::vector<float> out = backend_->read(out_, static_cast<int>(step.tokens.size()));
      for (const StepSequence& sequence : step.sequences) {
        const auto part = rows_of(out, out_.cols, sequence.first_row, sequence.rows);
        outputs[sequence.slot].insert(outputs[sequence.slot].end(), part.begin(), part.end());
      }
    }
  }

  // The first sequence's last row once more, as if its second page came `repeats` times.
  std::vector<float> attend_past_copies(int repeats) {
    Step step;
    append(step, 0, shape_.length - 1, 1);
    const PageId second = step.pages[1];
    step.pages.insert(step.pages.begin() + 1, repeats - 1, second);
    step.sequences[0].first_position += (repeats - 1) * kPageTokens;
    backend_->write(qkv_, rows_of(inputs_.qkv, qkv_.cols, shape_.length - 1));
    run(step);
    return backend_->read(out_, 1);
  }

  // Two single rows: the first sequence ends its first page, which the second then reads.
  std::vector<float> attend_through_a_shared_page() {
    Step start;
    append(start, 0, 0, kPageTokens - 1);
    backend_->write(qkv_, rows_of(inputs_.qkv, qkv_.cols, 0, kPageTokens - 1));
    run(start);

    Step step;
    append(step, 0, kPageTokens - 1, 1);
    append(step, 1, kPageTokens, 1);
    step.pages[1] = step.pages[0];
    backend_->write(qkv_, rows_of(inputs_.qkv, qkv_.cols, kPageTokens - 1, 2));
    run(step);
    return backend_->read(out_, 2);
  }

  const Codes& codes() const { return out_.codes; }

 private:
  void forward() {
    if (shape_.rotary) backend_->rotary_angles(rotary_, angles_);
    const Matrix* angles = shape_.rotary ? &angles_ : nullptr;
    backend_->attention(layer_, qkv_, angles, shape_.shares ? unread_ : out_);
    if (shape_.neighbour.kv_heads > 0)
      backend_->attention({}, neighbour_qkv_, nullptr, neighbour_out_);
    if (!shape_.shares) return;
    Attention reader = layer_;
    reader.stores = false;
    backend_->attention(reader, queries_, angles, out_);
  }

  void write(const std::vector<float>& qkv) {
    backend_->write(qkv_, qkv);
    if (!shape_.shares) return;
    std::vector<float> queries;
    for (size_t row = 0; row < qkv.size() / qkv_.cols; ++row) {
      const auto part = rows_of(qkv, qkv_.cols, row).first(queries_.cols);
      queries.insert(queries.end(), part.begin(), part.end());
    }
    backend_->write(queries_, queries);
  }

  // The sequences' pages interleave and run backwards.
  void append(Step& step, int slot, int first_position, int rows) const {
    step.sequences.push_back({slot, static_cast<int>(step.tokens.size()), rows, first_position,
                              static_cast<int>(step.pages.size())});
    step.tokens.resize(step.tokens.size() + rows);
    for (int page = 0; page < ceil_div(first_position + rows, kPageTokens); ++page) {
      step.pages.push_back((pages_each_ - 1 - page) * kSequences + slot);
    }
  }

  void run(const Step& step) {
    backend_->submit(step);
    backend_->wait();
  }

  std::unique_ptr<Backend> backend_;
  Shape shape_;
  const Inputs& inputs_;
  Rotary rotary_;
  Attention layer_;
  Matrix qkv_;
  Matrix angles_;
  Matrix out_;
  Matrix queries_;
  Matrix unread_;
  Matrix neighbour_qkv_;
  Matrix neighbour_out_;
  int pages_each_;
};

class AttentionTest : public LargeBackendTest {
 protected:
  static Inputs inputs_for(const Shape& shape) {
    Inputs inputs{.qkv = noise(static_cast<size_t>(shape.length) * shape.qkv_cols(), 1),
                  .query_norm = noise(shape.head_dim, 2),
                  .key_norm = noise(shape.head_dim, 3),
                  .value_norm = noise(shape.head_dim, 4)};
    for (int i = 0; i < shape.rotated; i += 2) {
      inputs.frequencies.push_back(static_cast<float>(std::pow(1e4, -1.0 * i / shape.rotated)));
    }
    // Some weigh as much as ten keys, some as thousands, and two are beyond the range of exp.
    constexpr std::array kSinks{2.5F, 7.25F, -100.0F, 100.0F, 5.0F, 0.0F, 8.5F};
    for (int head = 0; head < shape.query_heads; ++head) {
      inputs.sinks.push_back(kSinks[head % kSinks.size()]);
    }
    for (int position = 0; shape.climbs && position < shape.length; ++position) {
      constexpr std::array kSlopes{8.0F, -8.0F, 1.0F, 0.0F};
      const int height = position / 40 * 4 % 48 - 24;
      for (int head = 0; head < shape.query_heads + shape.kv_heads; ++head) {
        inputs.qkv[position * shape.qkv_cols() + shape.col_of(head)] =
            head < shape.query_heads ? kSlopes[head % kSlopes.size()] : static_cast<float>(height);
      }
    }
    return inputs;
  }

  static std::unique_ptr<Runner> make_runner(const Shape& shape, const Inputs& inputs,
                                             Quantization reader = Quantization::kNone) {
    const int rows = Runner::kSequences * round_up(shape.length, kPageTokens);
    CacheSpec cache(2, shape.kv_heads, shape.head_dim);
    if (shape.neighbour.kv_heads > 0) cache.layers.front() = shape.neighbour;
    return std::make_unique<Runner>(
        make_backend({Runner::kSequences, rows, Runner::kSequences, 1 << 16}, cache, 64,
                     shape.query_heads, shape.float8_cache),
        shape, inputs, reader);
  }

  // q, k, the weights and the result are each rounded. An FP8 cache is read as FP16.
  static double bound(const Shape& shape) {
    return 4 * std::max(rounding(), shape.float8_cache ? 0x1p-11 : 0);
  }

  static void check(const Shape& shape, Quantization reader = Quantization::kNone) {
    SCOPED_TRACE(testing::Message() << shape.query_heads << " heads of " << shape.head_dim);
    const Inputs inputs = inputs_for(shape);
    auto runner = make_runner(shape, inputs);
    std::vector<float> whole = runner->attend({{shape.length}})[0];
    const Cached cached(shape, inputs);
    ErrorBound errors(bound(shape));
    for (int position = shape.length - 1; position >= 0; position -= shape.length / 12 + 1) {
      errors.add("position " + std::to_string(position), rows_of(whole, shape.out_cols(), position),
                 reference(shape, inputs, cached, position));
    }
    EXPECT_TRUE(errors.holds());
    if (reader != Quantization::kNone && has_codes()) {
      runner = make_runner(shape, inputs, reader);
      const std::vector<float> plain = std::exchange(whole, runner->attend({{shape.length}})[0]);
      EXPECT_TRUE(holds_codes_of(whole, plain, shape.out_cols(), runner->codes(), rounding()));
    }

    // Single rows beside other single rows, and beside chunks that end anywhere in a page.
    const int stride = shape.length / 4;
    for (const auto& output :
         runner->attend({{stride, 1, 1, 3}, {1, 63, 1, 1, stride}, {7, 1, 1, stride + 57, 64}})) {
      EXPECT_TRUE(same_bits(output, whole, shape.out_cols()));
    }
    // One sequence alone, with single rows on both sides of a page's end.
    EXPECT_TRUE(same_bits(runner->attend({{1, 1, 60, 1, 1, 1, 1, 62 + stride / 64 * 64}})[0], whole,
                          shape.out_cols()));
  }

  // Past several of the GPU's segments, where the CPU's plain kernels would take too long.
  static int long_length() { return GetParam().cuda ? 2500 : 420; }
  // Past a page, and past a segment of the GPU's that is long or short.
  static int past_long_segment() { return GetParam().cuda ? 1200 : 70; }
  static int past_short_segments() { return GetParam().cuda ? 700 : 70; }
};

TEST_P(AttentionTest, AttendsWithoutGroupsOrRotation) {
  check({.query_heads = 3, .kv_heads = 3, .head_dim = 64, .length = 200, .rotary = false});
}

TEST_P(AttentionTest, SharesKeysWithinAGroup) {
  check({8, 2, 128, 150});
  check({9, 3, 64, 150});
}

TEST_P(AttentionTest, SharesOneHeadOfKeysAmongAll) {
  check({7, 1, 128, 150});
  check({24, 1, 64, 70});
}

TEST_P(AttentionTest, TakesALargeGroupInParts) { check({20, 2, 128, long_length() / 2}); }

TEST_P(AttentionTest, NormalizesEachHead) {
  check({4, 2, 128, 100, 0, true, true});
  check({4, 2, 64, 100, 0, true, true});
}

TEST_P(AttentionTest, AttendsToALongContext) {
  check({8, 2, 128, long_length()});
  check({1, 1, 64, long_length()});
}

TEST_P(AttentionTest, FollowsScoresThatClimb) {
  for (const int head_dim : {64, 128}) {
    check({4, 1, head_dim, long_length(), 0, false, false, false, true});
  }
}

TEST_P(AttentionTest, SlidesItsWindow) {
  check({2, 1, 64, 200, 1});
  check({4, 2, 64, 300, 37});
}

TEST_P(AttentionTest, SlidesItsWindowPastSegments) {
  check({3, 1, 128, long_length(), long_length() / 3});
}

TEST_P(AttentionTest, ReadsAnFp8Cache) {
  check({4, 2, 128, GetParam().cuda ? 2500 : 150, 0, true, true, true});
}

TEST_P(AttentionTest, ReadsAnFp8CacheOfNarrowHeadsInAWindow) {
  check({3, 1, 64, GetParam().cuda ? 2500 : 200, GetParam().cuda ? 900 : 90, true, false, true});
}

TEST_P(AttentionTest, QuantizesForItsReader) {
  for (const Quantization reader : quantizations()) {
    check({2, 1, 128, GetParam().cuda ? 2500 : 70}, reader);
    check({3, 3, 64, 70}, reader);
  }
}

TEST_P(AttentionTest, AddsASinkForEachHead) {
  check({.query_heads = 16, .kv_heads = 2, .head_dim = 64, .length = 150, .sinks = true});
  check({.query_heads = 10, .kv_heads = 1, .head_dim = 128, .length = 70, .sinks = true});
}

TEST_P(AttentionTest, KeepsTheSinkAsItsWindowSlides) {
  check({.query_heads = 8,
         .kv_heads = 1,
         .head_dim = 64,
         .length = 300,
         .window = 128,
         .sinks = true});
  check({.query_heads = 2,
         .kv_heads = 2,
         .head_dim = 64,
         .length = long_length(),
         .window = 37,
         .sinks = true});
}

TEST_P(AttentionTest, CountsTheSinkOnceInALongContext) {
  check({.query_heads = 8, .kv_heads = 1, .head_dim = 64, .length = long_length(), .sinks = true});
  check({.query_heads = 2, .kv_heads = 1, .head_dim = 128, .length = long_length(), .sinks = true});
}

TEST_P(AttentionTest, WeighsTheSinkAgainstScoresThatClimb) {
  check({.query_heads = 8,
         .kv_heads = 1,
         .head_dim = 64,
         .length = long_length(),
         .rotary = false,
         .climbs = true,
         .sinks = true});
}

TEST_P(AttentionTest, AddsASinkToAnFp8Cache) {
  check({.query_heads = 4,
         .kv_heads = 2,
         .head_dim = 64,
         .length = long_length() / 2,
         .float8_cache = true,
         .sinks = true});
}

TEST_P(AttentionTest, AddsASinkBeforeItQuantizes) {
  check({.query_heads = 2,
         .kv_heads = 1,
         .head_dim = 128,
         .length = long_length() / 2,
         .sinks = true},
        Quantization::kFloat8);
}

TEST_P(AttentionTest, ReadsAPageThatAnotherRowOfTheStepEnds) {
  for (const int head_dim : {128, 256}) {
    const Shape shape{4, 2, head_dim, kPageTokens + 1};
    const Inputs inputs = inputs_for(shape);
    const std::vector<float> whole = make_runner(shape, inputs)->attend({{shape.length}})[0];
    EXPECT_TRUE(same_bits(make_runner(shape, inputs)->attend_through_a_shared_page(),
                          rows_of(whole, shape.out_cols(), kPageTokens - 1, 2)))
        << head_dim;
  }
}

TEST_P(AttentionTest, FindsAPlantedKeyFarBackInAnFp8Cache) {
  constexpr int kRepeats = 32768 / kPageTokens;
  constexpr int kPlanted = 5;
  const Shape shape{1, 1, 128, 2 * kPageTokens + 9, 0, false, false, true};
  const int last = shape.length - 1;
  Inputs inputs = inputs_for(shape);
  // A score near 12 outweighs the 32,768 others, and yet they have a share worth summing well.
  for (int i = 0; i < shape.head_dim; ++i) {
    inputs.qkv[kPlanted * shape.qkv_cols() + shape.head_dim + i] =
        std::copysign(1.375F, inputs.qkv[last * shape.qkv_cols() + i]);
  }
  const auto runner = make_runner(shape, inputs);
  runner->attend({{shape.length}});
  const std::vector<float> found = runner->attend_past_copies(kRepeats);

  EXPECT_LT(relative_error(found, reference(shape, inputs, {shape, inputs}, last, kRepeats)),
            bound(shape));
  EXPECT_LT(relative_error(found, head_of(shape, inputs, kPlanted, 2)), 0.5);  // 1 if it is lost.
}

TEST_P(AttentionTest, TakesHeadsOf96) { check({2, 2, 96, 70}); }

TEST_P(AttentionTest, TakesHeadsOf256) { check({4, 2, 256, 70}); }

TEST_P(AttentionTest, TakesHeadsOf512) { check({2, 1, 512, 70}); }

TEST_P(AttentionTest, ReadsAnFp8CacheOf96) { check({2, 2, 96, 70, 0, true, false, true}); }

TEST_P(AttentionTest, ReadsAnFp8CacheOf256) { check({2, 2, 256, 70, 0, true, false, true}); }

TEST_P(AttentionTest, ReadsAnFp8CacheOf512) { check({2, 1, 512, 70, 0, true, false, true}); }

TEST_P(AttentionTest, NormalizesPaddedAndWideHeads) {
  check({1, 1, 96, 70, 0, true, true});
  check({1, 1, 512, 70, 0, true, true});
}

TEST_P(AttentionTest, MergesSegmentsOfPaddedHeads) { check({1, 1, 96, past_long_segment()}); }

TEST_P(AttentionTest, MergesSegmentsOfWideHeads) {
  check({3, 1, 256, past_short_segments()});
  check({2, 1, 512, past_short_segments()});
}

TEST_P(AttentionTest, TakesALargeGroupOfWideHeads) {
  check({GetParam().cuda ? 24 : 3, 1, 256, past_short_segments() / 2});
  check({GetParam().cuda ? 16 : 3, 1, 512, past_short_segments() / 2});
}

TEST_P(AttentionTest, SlidesItsWindowOverWideHeads) {
  check({2, 1, 256, past_long_segment(), 37});
  check({1, 1, 512, past_short_segments(), past_short_segments() / 2});
}

TEST_P(AttentionTest, FollowsScoresOfWideHeadsThatClimbPastASink) {
  check({.query_heads = 4,
         .kv_heads = 1,
         .head_dim = 256,
         .length = past_short_segments(),
         .rotary = false,
         .climbs = true,
         .sinks = true});
}

TEST_P(AttentionTest, RotatesPartOfAHead) {
  check({.query_heads = 3, .kv_heads = 1, .head_dim = 128, .length = 70, .rotated = 96});
  check({.query_heads = 2,
         .kv_heads = 1,
         .head_dim = 256,
         .length = 70,
         .head_norms = true,
         .rotated = 64});
}

TEST_P(AttentionTest, CapsItsScores) {
  check({.query_heads = 2, .kv_heads = 1, .head_dim = 128, .length = 70, .score_cap = 2});
  check({.query_heads = 2,
         .kv_heads = 1,
         .head_dim = 256,
         .length = past_short_segments(),
         .score_cap = 50});
}

TEST_P(AttentionTest, GatesItsResult) {
  check({.query_heads = 4,
         .kv_heads = 2,
         .head_dim = 256,
         .length = past_short_segments(),
         .gated = true});
}

TEST_P(AttentionTest, NormalizesValues) {
  check({.query_heads = 2, .kv_heads = 2, .head_dim = 256, .length = 70, .value_norm = true});
}

TEST_P(AttentionTest, ReadsTheKeysOfAnEarlierCall) {
  check({.query_heads = 2, .kv_heads = 1, .head_dim = 256, .length = 70, .shares = true});
  check({.query_heads = 2,
         .kv_heads = 1,
         .head_dim = 128,
         .length = past_long_segment(),
         .shares = true});
  check({.query_heads = 2,
         .kv_heads = 1,
         .head_dim = 128,
         .length = 70,
         .float8_cache = true,
         .shares = true});
}

TEST_P(AttentionTest, TakesLayersOfTwoShapes) {
  check({.query_heads = 4,
         .kv_heads = 1,
         .head_dim = 512,
         .length = past_short_segments(),
         .neighbour = {2, 256}});
  check({.query_heads = 2,
         .kv_heads = 2,
         .head_dim = 64,
         .length = past_short_segments(),
         .neighbour = {1, 256}});
}

TEST_P(AttentionTest, QuantizesOtherHeadsForItsReader) {
  check({2, 1, 256, 70}, Quantization::kFloat8);
  check({.query_heads = 1, .kv_heads = 1, .head_dim = 128, .length = 70, .score_cap = 2},
        Quantization::kFloat8);
}

INSTANTIATE_FOR_ALL_TARGETS(AttentionTest);

}  // namespace
}  // namespace warploom
