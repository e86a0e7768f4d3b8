// Rows that move between GPUs while products run give the bits of those that move in between.
#include <algorithm>
#include <array>
#include <string>

#include "backend/ranks_rig.h"
#include "checkpoint/noise.h"

namespace warploom {
namespace {

// Fewer than the ranks, around the edges of tiles, and more than a band.
constexpr std::array kRowCounts{2, 31, 129, 2600, 256, 700, 2049, 1};
constexpr int kMostRows = 2600;
constexpr ExpertsShape kShape{12, 3};

struct Form {
  int hidden;
  Scaling scaling = Scaling::kNone;
  bool mxfp4 = false;  // Of the experts.
};

// An MLP, and then experts beside a shared MLP, twice. Each rank has weights of its own.
class Layers {
 public:
  Layers(Backend& backend, const Form& form, int rank, int held_experts)
      : backend_(backend),
        form_(form),
        rank_(rank),
        norm_{.epsilon = 1e-5F, .weight = backend.pack_floats(std::vector<float>(form.hidden, 1))},
        up_(backend.pack(source("up", 2 * kInner, form.hidden, false))),
        down_(backend.pack(source("down", form.hidden, kInner, true))),
        router_(backend.pack({noise_matrix("router", kShape.experts, form.hidden)})),
        experts_up_(pack_experts(held_experts, 2 * kInner, form.hidden)),
        experts_down_(pack_experts(held_experts, form.hidden, kInner)),
        residual_(backend.allocate(Rows::kTokens, form.hidden, Role::kHidden)),
        normed_(backend.allocate(Rows::kTokens, form.hidden, Role::kLinearInput)),
        mlp_input_(backend.input_for(up_, normed_, Writer::kNorm)),
        expanded_(input(down_, Rows::kTokens, Writer::kLinear)),
        logits_(backend.allocate(Rows::kTokens, kShape.experts, Role::kFloat32)),
        dispatched_(input(experts_up_, Rows::kRouted, Writer::kDispatch)),
        in_experts_(input(experts_down_, Rows::kRouted, Writer::kLinear)),
        results_(backend.allocate(Rows::kRouted, form.hidden, Role::kHidden)) {}

  const Matrix& residual() const { return residual_; }

  void forward() const {
    for (const bool has_shared_mlp : {true, false}) {
      run_mlp();
      backend_.normalize(Rows::kTokens, norm_, residual_, normed_);
      backend_.linear(Rows::kTokens, router_, normed_, logits_);
      backend_.route(Rows::kTokens, {}, logits_);
      backend_.dispatch(normed_, dispatched_);
      if (has_shared_mlp) run_mlp();
      backend_.linear(Rows::kRouted, experts_up_, dispatched_, in_experts_);
      backend_.linear(Rows::kRouted, experts_down_, in_experts_, results_);
      backend_.combine(results_, residual_);
    }
  }

 private:
  static constexpr int kInner = 384;

  LinearSource source(const std::string& name, int rows, int cols, bool adds) const {
    const std::string own = name + std::to_string(rank_);
    const bool float8 = form_.scaling != Scaling::kNone;
    const bool gated = cols == form_.hidden;
    return {.weight = float8 ? float8_noise_matrix(own, rows, cols, form_.scaling)
                             : noise_matrix(own, rows, cols),
            .activation = gated ? Activation::kSilu : Activation::kNone,
            .gated = gated,
            .quantization = float8 ? Quantization::kFloat8 : Quantization::kNone,
            .adds = adds};
  }

  const Linear& pack_experts(int count, int rows, int cols) const {
    std::vector<LinearSource> experts;
    for (int expert = 0; expert < count; ++expert) {
      const std::string name = fmt::format("expert {} of {}", expert, rank_);
      experts.push_back(source(name, rows, cols, false));
      if (!form_.mxfp4) continue;
      experts.back().weight = mx_noise_matrix(name, rows, cols);
      experts.back().quantization = Quantization::kMxFloat4;
    }
    return backend_.pack_experts(experts);
  }

  Matrix input(const Linear& reader, Rows rows, Writer writer) const {
    return backend_.input_for(reader, backend_.allocate(rows, reader.inputs, Role::kLinearInput),
                              writer);
  }

  void run_mlp() const {
    backend_.normalize(Rows::kTokens, norm_, residual_, mlp_input_);
    backend_.linear(Rows::kTokens, up_, mlp_input_, expanded_);
    backend_.linear(Rows::kTokens, down_, expanded_, residual_);
  }

  Backend& backend_;
  Form form_;
  int rank_;
  Norm norm_;
  const Linear& up_;
  const Linear& down_;
  const Linear& router_;
  const Linear& experts_up_;
  const Linear& experts_down_;
  Matrix residual_;
  Matrix normed_;
  Matrix mlp_input_;
  Matrix expanded_;
  Matrix logits_;
  Matrix dispatched_;
  Matrix in_experts_;
  Matrix results_;
};

class OverlapTest : public RanksTest {
 protected:
  // For each rank and round.
  using Residuals = std::vector<std::vector<std::vector<float>>>;

  static Residuals run(const Parallelism& layout, const Form& form, int overlap_rows) {
    Residuals residuals(layout.ranks());
    on_ranks(layout, kMostRows, kShape, overlap_rows, [&](const Member& own) {
      Backend& backend = *own.backend;
      const int holders = layout.experts ? layout.ranks() : 1;
      const Layers layers(backend, form, own.index,
                          share_of(kShape.experts, holders, own.index % holders).count);
      backend.start(4, [&] { layers.forward(); });
      const int replica = own.index / layout.tensor;
      for (int round = 0; round < std::ssize(kRowCounts); ++round) {
        const auto rows_of = [&](int one) { return kRowCounts[(round + one) % kRowCounts.size()]; };
        int peer_rows = 0;
        for (int one = 0; one < layout.data; ++one) peer_rows = std::max(peer_rows, rows_of(one));
        const int rows = rows_of(replica);
        backend.write(layers.residual(),
                      noise(size_t{1} * rows * form.hidden, 8 * round + replica));
        own.run(round, rows, peer_rows);
        residuals[own.index].push_back(backend.read(layers.residual(), rows));
      }
    });
    return residuals;
  }

  static void check(const Form& form) {
    for (const Parallelism& layout : {Parallelism{2}, {3}, {4, 1, 1, true}, {2, 1, 2, true}}) {
      const Residuals apart = run(layout, form, 0), overlapped = run(layout, form, 1);
      ASSERT_FALSE(HasFailure());
      for (int rank = 0; rank < layout.ranks(); ++rank) {
        for (size_t round = 0; round < kRowCounts.size(); ++round) {
          SCOPED_TRACE(
              fmt::format("rank {} of {} x {}, round {}", rank, layout.tensor, layout.data, round));
          ASSERT_TRUE(all_finite(apart[rank][round], form.hidden));
          ASSERT_TRUE(same_bits(overlapped[rank][round], apart[rank][round], form.hidden));
        }
      }
    }
  }
};

TEST_P(OverlapTest, KeepsTheBitsOfPlainWeights) { check({.hidden = 648}); }
TEST_P(OverlapTest, KeepsTheBitsOfFp8ByRows) { check({648, Scaling::kRows}); }
TEST_P(OverlapTest, KeepsTheBitsOfFp8ByBlocks) { check({1152, Scaling::kBlocks}); }
TEST_P(OverlapTest, KeepsTheBitsOfMxfp4) { check({.hidden = 672, .mxfp4 = true}); }

std::vector<Target> gpu_targets() {
  std::vector<Target> targets = all_targets();
  std::erase_if(targets, [](const Target& target) { return !target.cuda; });
  return targets;
}

INSTANTIATE_TEST_SUITE_P(On, OverlapTest, testing::ValuesIn(gpu_targets()), target_name);

}  // namespace
}  // namespace warploom
