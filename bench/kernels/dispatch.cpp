#include "dispatch.h"

#include <future>

#include "attention.h"
#include "checkpoint/noise.h"
#include "comm/mesh.h"
#include "cuda/cuda_backend.h"
#include "timing.h"

namespace warploom::cuda {
namespace {

constexpr int kTokens = 128;
constexpr int kHidden = 7168;
constexpr ExpertsShape kShape{256, 8};
constexpr int kLayers = 50;

double time_rank(Backend& backend, int rank) {
  const auto noise = [&](int cols, Role role) {
    const Matrix matrix = backend.allocate(Rows::kTokens, cols, role);
    std::vector<float> values(size_t{kTokens} * cols);
    noise_matrix(std::to_string(rank), kTokens, cols)
        .read(0, kTokens, DType::kFloat32, values.data());
    backend.write(matrix, values);
    return matrix;
  };
  const Matrix logits = noise(kShape.experts, Role::kFloat32);
  const Matrix in = noise(kHidden, Role::kLinearInput);
  const Matrix residual = noise(kHidden, Role::kHidden);
  const Matrix routed = backend.input_for(
      {.quantization = Quantization::kFloat8, .scaling = Scaling::kBlocks},
      backend.allocate(Rows::kRouted, kHidden, Role::kLinearInput), Writer::kDispatch);
  const Matrix results = backend.allocate(Rows::kRouted, kHidden, Role::kHidden);
  backend.start(kTokens / kPageTokens, [&] {
    for (int layer = 0; layer < kLayers; ++layer) {
      backend.route(Rows::kTokens, {}, logits);
      backend.dispatch(in, routed);
      backend.combine(results, residual);
    }
  });
  Step step;
  add_sequence(step, kTokens, kTokens, 0);
  step.peer_rows = kTokens;
  return median_seconds(9, backend, step) / kLayers;
}

}  // namespace

double seconds_to_dispatch_and_combine(int ranks) {
  Mesh mesh(ranks, {});
  std::vector<std::unique_ptr<Backend>> backends(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    backends[rank] =
        make_cuda_backend({.limits = {1, kTokens, 1, kTokens},
                           .cache = {1, 1, 64},
                           .query_heads = 1,
                           .vocabulary = 1,
                           .experts = kShape,
                           .gpu_sharers = ranks,
                           .peers = peers_of(mesh, {.data = ranks, .experts = true}, rank)});
  }
  std::vector<std::future<double>> times(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    times[rank] = std::async(std::launch::async, time_rank, std::ref(*backends[rank]), rank);
  }
  double slowest = 0;
  for (std::future<double>& time : times) slowest = std::max(slowest, time.get());
  return slowest;
}

}  // namespace warploom::cuda
