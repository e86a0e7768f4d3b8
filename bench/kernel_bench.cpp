// Times the GPU's products and attention on the shapes of Llama-3.1-8B, in BF16. Each figure is the
// median of graph replays over random inputs that together exceed the L2 cache.
//
//   kernel_bench gemm        the plan that the engine picks
//   kernel_bench gemm-plans  every plan, to fit the cost model in cuda/gemm.cpp
//   kernel_bench attention   with RoPE and the store to the cache
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <string_view>

#include "cuda/cuda_backend.h"
#include "cuda/gemm.h"
#include "cuda/gpu.h"

namespace warploom::cuda {
namespace {

constexpr DType kDType = DType::kBFloat16;
constexpr int kMaxRows = 8192;

double median_seconds(int runs, const std::function<void()>& run) {
  run();
  std::vector<double> seconds(runs);
  for (double& sample : seconds) {
    const auto start = std::chrono::steady_clock::now();
    run();
    sample = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(seconds);
  return seconds[runs / 2];
}

// Uniform in [-1, 1). Zeros would draw less power, and so run faster.
std::vector<float> noise(size_t count) {
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i)
    values[i] = static_cast<float>(mix_bits(i) >> 40) * 0x1p-23F - 1;
  return values;
}

struct Projection {
  std::string_view name;
  int weight_rows;
  int inputs;
  bool gated = false;
};

class GemmBench {
 public:
  explicit GemmBench(const Projection& projection) : projection_(projection) {
    const std::vector<float> values = noise(size_t{1} << 22);
    const auto matrix = [&](int rows, int cols) {
      return MatrixSource{rows, cols, [&values, cols](int first, int count, DType dtype, void* to) {
                            convert(&values[first % 4099], DType::kFloat32, to, dtype,
                                    static_cast<size_t>(count) * cols);
                          }};
    };
    WeightLoader loader(kDType, 16);
    while (weights_.size() < 2 || static_cast<double>(weights_.size()) * weight_bytes() < 4e8) {
      weights_.push_back(loader.load({matrix(projection.weight_rows, projection.inputs),
                                      {},
                                      projection.gated ? Activation::kSilu : Activation::kNone,
                                      projection.gated}));
    }
    x_ = loader.load({matrix(kMaxRows, projection.inputs)}).weight;
    out_ = allocate_device(size_of(kDType) * kMaxRows * projection.weight_rows);
  }

  void report(int rows, const GemmPlan& plan, std::string_view note) {
    const int outputs = weights_[0].outputs;
    const Matrix in{x_.get(), kDType, kMaxRows, projection_.inputs, projection_.inputs};
    const Matrix out{out_.get(), kDType, kMaxRows, outputs, outputs};
    const size_t launches = weights_.size() * (rows <= 512 ? 8 : 1);
    stream_.upload(rows_.get(), &rows, sizeof(rows));
    const Graph graph = stream_.capture([&] {
      for (size_t i = 0; i < launches; ++i) {
        launch_gemm(stream_, plan, reinterpret_cast<const int32_t*>(rows_.get()), rows,
                    weights_[i % weights_.size()], in, out);
      }
    });
    const double seconds = median_seconds(3,
                                          [&] {
                                            stream_.replay(graph);
                                            stream_.synchronize();
                                          }) /
                           static_cast<double>(launches);
    fmt::print(
        "{:8} {:5} rows  tile {} {:3} {}  sharers {} {}  stages {:2}  {:8.2f} us {:5.0f} GB/s "
        "{:4.0f} TFLOP/s{}\n",
        projection_.name, rows, plan.tile.warpgroups, plan.tile.cols, plan.tile.chunks,
        plan.x_sharers, plan.weight_sharers, plan.stages, seconds * 1e6,
        weight_bytes() / seconds / 1e9, weight_bytes() * rows / seconds / 1e12, note);
  }

 private:
  double weight_bytes() const { return 2.0 * projection_.weight_rows * projection_.inputs; }

  Projection projection_;
  Stream stream_;
  std::vector<PackedLinear> weights_;
  DeviceMemory x_;
  DeviceMemory out_;
  DeviceMemory rows_ = allocate_device(sizeof(int32_t));
};

void time_products(bool every_plan) {
  const int multiprocessors = Gpu::use().multiprocessors();
  for (const Projection& projection : {Projection{"qkv", 6144, 4096},
                                       {"out", 4096, 4096},
                                       {"gate_up", 28672, 4096, true},
                                       {"down", 4096, 14336},
                                       {"head", 128256, 4096}}) {
    GemmBench bench(projection);
    for (const int rows : {1, 16, 32, 64, 128, 256, 512, 1024, kMaxRows}) {
      if (projection.name == "head" && rows > 64) break;
      const GemmShape shape{rows, projection.weight_rows, projection.inputs};
      bench.report(rows, plan_gemm(shape, multiprocessors), every_plan ? "  picked" : "");
      if (!every_plan) continue;
      for (const GemmTile& tile : gemm_tiles()) {
        const int tiles = ceil_div(rows, 64 * tile.warpgroups) * (shape.weight_rows / tile.cols);
        if ((rows <= 64 && tile.warpgroups > 1) || tiles < multiprocessors / 3 ||
            (tiles > 5 * multiprocessors && tile.cols * tile.warpgroups < (rows > 64 ? 384 : 96))) {
          continue;  // Hopeless.
        }
        for (const auto& [x_sharers, weight_sharers] : {std::pair{1, 1}, {2, 1}, {1, 2}}) {
          if (weight_sharers > 1 && rows <= 64 * tile.warpgroups) continue;
          const GemmPlan plan = plan_gemm(shape, tile, x_sharers, weight_sharers);
          if (plan.stages >= 2) bench.report(rows, plan, "");
        }
      }
    }
  }
}

// `rows` of each sequence attend to `length` tokens.
void time_attention(int batch, int rows, int length) {
  constexpr int kHeads = 32;
  constexpr CacheSpec kCache{.layers = 32, .kv_heads = 8, .head_dim = 128};
  const int pages = ceil_div(length, kPageTokens);
  const int fill_rows = std::max(batch * rows, length);
  const auto backend = make_cuda_backend({.limits = {batch, fill_rows, batch, length},
                                          .cache = kCache,
                                          .query_heads = kHeads,
                                          .vocabulary = 1});
  const int cols = (kHeads + 2 * kCache.kv_heads) * kCache.head_dim;
  const Matrix qkv = backend->allocate(Rows::kTokens, cols, Role::kHidden);
  const Matrix angles = backend->allocate(Rows::kTokens, kCache.head_dim, Role::kFloat32);
  const Matrix out = backend->allocate(Rows::kTokens, kHeads * kCache.head_dim, Role::kLinearInput);
  const Rotary rotary{backend->pack_floats(noise(kCache.head_dim / 2))};
  backend->start(batch * pages, [&] {
    backend->rotary_angles(rotary, angles);
    for (int layer = 0; layer < kCache.layers; ++layer) {
      backend->attention({layer, 0.088F}, qkv, &angles, out);
    }
  });
  backend->write(qkv, noise(static_cast<size_t>(fill_rows) * cols));

  const auto run = [&](int first_sequence, int sequences, int rows_each) {
    Step step;
    for (int i = 0; i < sequences; ++i) {
      step.sequences.push_back({i, i * rows_each, rows_each, length - rows_each, i * pages});
    }
    for (int i = 0; i < sequences * pages; ++i) step.pages.push_back(first_sequence * pages + i);
    step.tokens.resize(static_cast<size_t>(sequences) * rows_each);
    backend->submit(step);
    backend->wait();
  };
  for (int sequence = 0; sequence < batch; ++sequence) run(sequence, 1, length);

  const double seconds = median_seconds(7, [&] { run(0, batch, rows); }) / kCache.layers;
  const double tokens = 1.0 * batch * length;
  fmt::print("{:3} x {:5}, {:4} rows each  {:8.2f} us", batch, length, rows, seconds * 1e6);
  if (rows == 1) {
    fmt::print(" {:5.0f} GB/s\n", tokens * 4 * kCache.kv_heads * kCache.head_dim / seconds / 1e9);
  } else {
    fmt::print(" {:5.0f} TFLOP/s\n",
               tokens * 2 * length * kHeads * kCache.head_dim / seconds / 1e12);
  }
}

int run(std::string_view what) {
  if (what == "gemm" || what == "gemm-plans") {
    time_products(what == "gemm-plans");
  } else if (what == "attention") {
    for (const auto& [batch, length] : {std::pair{1, 256}, {1, 16384}, {64, 1024}, {64, 2048}}) {
      time_attention(batch, 1, length);
    }
    time_attention(4, 2048, 2048);
    time_attention(4, 4096, 4096);
  } else {
    fmt::print(stderr, "usage: kernel_bench gemm|gemm-plans|attention\n");
    return 2;
  }
  return 0;
}

}  // namespace
}  // namespace warploom::cuda

int main(int argc, char** argv) {
  try {
    return warploom::cuda::run(argc == 2 ? argv[1] : "");
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
