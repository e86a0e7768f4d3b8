// Times the GPU's products and attention, by default on the shapes of Llama-3.1-8B. Each figure is
// the median of graph replays over random inputs that together exceed the L2 cache.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <span>
#include <string>

#include "attention.h"
#include "cuda/gpu.h"
#include "cuda/portable_gemm.h"
#include "delta.h"
#include "dispatch.h"
#include "gemm.h"
#include "latent.h"
#include "overlap.h"

namespace warploom::cuda {
namespace {

constexpr std::string_view kUsage = R"(usage: kernel_bench COMMAND
  gemm bf16|fp8|fp8-blocks ROWS...        the plan that the engine picks
  gemm-plans bf16|fp8|fp8-blocks ROWS...  every plan, to fit the cost models
  experts | experts-plans                 the like for grouped products
  latent                                  latent attention's decode
  delta                                   the gated delta rule's decode and prefill
  dispatch                                routing, dispatch and combine, with ranks on one GPU
  overlap                                 products with their transfers, over an emulated link
  attention                               decode and prefill, with both kinds of cache
  heads                                   the like for heads of 96, 256 and 512
  figures                                 those of docs/performance.md, as JSON Lines
)";

constexpr std::array<std::string_view, 3> kForms{"bf16", "fp8", "fp8-blocks"};  // As in Scaling.

// A plan that leaves most of the GPU idle, or takes many small tiles, is not worth its time.
bool is_hopeless(const GemmPlan& plan, const GemmShape& shape) {
  const int multiprocessors = Gpu::use().multiprocessors();
  const int tiles = plan.tiles_for(shape);
  const bool small = plan.tile.cols * plan.tile.warpgroups < (shape.max_rows > 64 ? 256 : 96);
  return (shape.max_rows <= 64 && plan.tile.warpgroups > 1) || tiles < multiprocessors / 3 ||
         (tiles > 3 * multiprocessors && small);
}

// One way to run a product.
struct Variant {
  std::string name;
  std::function<void(Stream&, Product)> launch;
};

// The engine's pick comes first.
std::vector<Variant> hopper_variants(const GemmShape& shape) {
  std::vector<GemmPlan> plans = gemm_plans(shape);
  std::erase_if(plans, [&](const GemmPlan& plan) {
    return shape.stack == Stack::kOne && is_hopeless(plan, shape);
  });
  plans.insert(plans.begin(), plan_gemm(shape, Gpu::use().multiprocessors()));
  std::vector<Variant> variants;
  variants.reserve(plans.size());
  for (const GemmPlan& plan : plans) {
    variants.push_back(
        {fmt::format("tile {} {:3} {}  sharers {} {}  stages {:2}", plan.tile.warpgroups,
                     plan.tile.cols, plan.tile.chunks, plan.x_sharers, plan.weight_sharers,
                     plan.stages),
         [plan](Stream& stream, const Product& product) { launch_gemm(stream, product, plan); }});
  }
  return variants;
}

std::vector<Variant> portable_variants(const GemmShape& shape, const Linear& weight) {
  const GpuShape gpu = Gpu::use().shape();
  const portable::Format format = portable::format_of(weight, gpu.kernels);
  std::vector<portable::Tile> tiles = portable::tiles_for(shape, format, gpu.kernels);
  std::erase_if(tiles, [&](const portable::Tile& tile) {
    return tile.tokens > 8 * shape.max_rows + 8 ||
           32 * tile.tokens < std::min(shape.max_rows, 2048);
  });
  tiles.insert(tiles.begin(), portable::plan_tile(shape, format, gpu));
  std::vector<Variant> variants;
  variants.reserve(tiles.size());
  for (const portable::Tile& tile : tiles) {
    variants.push_back({fmt::format("tile {:3} {:3}  steps {:2}  stages {}", tile.rows, tile.tokens,
                                    tile.steps, tile.stages),
                        [tile](Stream& stream, const Product& product) {
                          portable::launch_gemm(stream, product, tile);
                        }});
  }
  return variants;
}

void print_product(const Projection& projection, Scaling scaling,
                   const std::vector<int>& row_counts, bool every_plan) {
  GemmBench bench(projection, scaling, std::ranges::max(row_counts));
  for (const int rows : row_counts) {
    if (projection.name == "head" && rows > 512) continue;
    const GemmShape shape = bench.shape(rows);
    std::vector<Variant> variants = Gpu::use().kernels().are_portable
                                        ? portable_variants(shape, bench.weight())
                                        : hopper_variants(shape);
    if (!every_plan) variants.resize(1);
    for (const Variant& variant : variants) {
      const double seconds = bench.seconds(rows, variant.launch);
      fmt::print("{:8} {:5} rows  {}  {:8.2f} us {:5.0f} GB/s {:4.0f} TFLOP/s{}\n", projection.name,
                 rows, variant.name, seconds * 1e6, bench.weight_bytes() / seconds / 1e9,
                 bench.operations(rows) / seconds / 1e12,
                 every_plan && &variant == variants.data() ? "  picked" : "");
    }
  }
}

void print_products(Scaling scaling, const std::vector<int>& row_counts, bool every_plan) {
  for (const Projection& projection : {Projection{"qkv", 6144, 4096, Writer::kNorm},
                                       {"out", 4096, 4096, Writer::kAttention},
                                       {"gate_up", 28672, 4096, Writer::kNorm, true},
                                       {"down", 4096, 14336, Writer::kLinear},
                                       {"head", 128256, 4096, Writer::kNorm}}) {
    print_product(projection, scaling, row_counts, every_plan);
  }
}

Projection deepgemm_experts(int experts) {
  return {"fp8", 4096, 7168, Writer::kDispatch, false, experts};
}

std::array<Projection, 2> qwen_experts(int experts) {
  return {{{"qwen_up", 1536, 2048, Writer::kDispatch, true, experts},
           {"qwen_dn", 2048, 768, Writer::kLinear, false, experts}}};
}

// DeepGEMM's two shapes, then the layers of Qwen3-30B-A3B and gpt-oss-20b: with all experts, and
// with those of one token.
void print_experts(bool every_plan) {
  const auto print = [&](const Projection& projection, Scaling scaling, std::vector<int> rows) {
    for (int& each : rows) each *= projection.experts;
    print_product(projection, scaling, rows, every_plan);
  };
  print(deepgemm_experts(4), Scaling::kBlocks, {8192});
  print(deepgemm_experts(16), Scaling::kBlocks, {32});
  for (const auto& [experts, rows] : {std::pair{128, std::vector{8, 64, 512}}, {8, {1}}}) {
    for (const Projection& each : qwen_experts(experts)) print(each, Scaling::kNone, rows);
  }
  for (const auto& [experts, rows] : {std::pair{32, std::vector{8, 128, 1024}}, {4, {1}}}) {
    print({"oss_up", 5760, 2880, Writer::kDispatch, true, experts, true}, Scaling::kNone, rows);
    print({"oss_dn", 2880, 2880, Writer::kLinear, false, experts, true}, Scaling::kNone, rows);
  }
}

void print_latent() {
  for (const auto& [heads, tokens] : {std::pair{16, 1}, {16, 2}, {128, 1}, {128, 2}}) {
    const AttentionTime time = time_latent_decode(heads, tokens);
    fmt::print("{:3} heads {} tokens  {:8.2f} us {:5.0f} GB/s {:4.0f} TFLOP/s\n", heads, tokens,
               time.seconds * 1e6, time.gigabytes_s, time.teraflop_s);
  }
}

void print_delta() {
  for (const DeltaCase& test : {DeltaCase{1, 1, false},
                                {8, 1, false},
                                {64, 1, false},
                                {64, 4, false},
                                {1, 512, false},
                                {1, 8192, true},
                                {4, 2048, true},
                                {64, 128, true}}) {
    const DeltaTime time = time_delta_rule(test);
    fmt::print("{:7} {:4} x {:5}  {:8.2f} us {:5.0f} GB/s\n", test.prompt ? "prefill" : "decode",
               test.sequences, test.rows, time.seconds * 1e6, time.gigabytes_s);
  }
}

// Llama-3.1-70B's products on one of so many tensor ranks.
std::array<Projection, 4> llama_70b_layer(int ranks) {
  return {{{"qkv", 10240 / ranks, 8192, Writer::kNorm},
           {"out", 8192, 8192 / ranks, Writer::kAttention},
           {"gate_up", 57344 / ranks, 8192, Writer::kNorm, true},
           {"down", 8192, 28672 / ranks, Writer::kLinear}}};
}

// Experts likewise.
std::array<Projection, 2> experts_layer(int experts, int hidden, int own_width) {
  return {{{"up", 2 * own_width, hidden, Writer::kDispatch, true, experts},
           {"down", hidden, own_width, Writer::kLinear, false, experts}}};
}

void print_overlap() {
  const auto print_layer = [](std::string_view model, std::span<const Projection> layer,
                              Scaling scaling, int ranks, int top_k = 1) {
    const auto print = [&](std::string_view name, const OverlapSeconds& it) {
      fmt::print(
          "{:13} {} ranks {:10} {:8} alone {:7.1f} us  unfused {:7.1f}  fused {:7.1f}  without a "
          "limit "
          "{:7.1f}  hidden {:3.0f}%  slower {:5.1f}%\n",
          model, ranks, kForms.at(static_cast<size_t>(scaling)), name, it.product * 1e6,
          it.unfused * 1e6, it.fused * 1e6, it.fused_without_limit * 1e6, 100 * it.hidden(),
          100 * it.slowdown());
    };
    OverlapSeconds all;
    for (const Projection& each : layer) {
      const OverlapSeconds one = time_overlap(each, scaling, ranks, 4096, top_k);
      print(each.name, one);
      all = {all.product + one.product, all.unfused + one.unfused, all.fused + one.fused,
             all.fused_without_limit + one.fused_without_limit};
    }
    print("layer", all);
  };
  for (const Scaling scaling : {Scaling::kNone, Scaling::kRows}) {
    for (const int ranks : {2, 4, 8}) {
      print_layer("Llama-70B", llama_70b_layer(ranks), scaling, ranks);
    }
  }
  for (const Scaling scaling : {Scaling::kNone, Scaling::kBlocks}) {
    print_layer("Mixtral-8x22B", experts_layer(8, 6144, 16384 / 4), scaling, 4, 2);
    print_layer("Qwen3-235B", experts_layer(128, 4096, 1536 / 4), scaling, 4, 8);
  }
}

// As many tokens as 64 x 2,048: one of 32,768, four of 8,192, eleven of 4,096 and many short ones.
AttentionCase uneven_decode() {
  std::vector<int> lengths{32768};
  lengths.insert(lengths.end(), 4, 8192);
  lengths.insert(lengths.end(), 11, 4096);
  for (int i = 0; i < 48; ++i) lengths.push_back(50 + 16 * i);
  return {lengths, true};
}

void print_attention() {
  const auto print = [](const AttentionCase& test) {
    const AttentionTime time = time_attention(test);
    fmt::print("{:7} {:4} x {:5}  {:4} cache  {:8.2f} us {:5.0f} GB/s {:4.0f} TFLOP/s\n",
               test.decode ? "decode" : "prefill", test.lengths.size(), test.lengths[0],
               test.float8_cache ? "fp8" : "bf16", time.seconds * 1e6, time.gigabytes_s,
               time.teraflop_s);
  };
  for (const bool float8 : {false, true}) {
    for (const auto& [batch, length] : {std::pair{1, 256}, {64, 1024}, {64, 2048}, {1024, 192}}) {
      print({std::vector(batch, length), true, float8});
    }
    for (const auto& [batch, length] : {std::pair{64, 128}, {4, 2048}, {4, 4096}}) {
      print({std::vector(batch, length), false, float8});
    }
  }
}

struct Rates {
  double gigabytes_s;  // Of weights.
  double teraflop_s;
};

// Of the products together, each with the plan that the engine picks. `rows` is for each expert.
Rates rates_of(std::span<const Projection> projections, Scaling scaling, int rows) {
  double bytes = 0;
  double operations = 0;
  double seconds = 0;
  for (const Projection& projection : projections) {
    const int all = rows * std::max(1, projection.experts);
    GemmBench bench(projection, scaling, all);
    bytes += bench.weight_bytes();
    operations += bench.operations(all);
    seconds += bench.seconds(all);
  }
  return {bytes / seconds / 1e9, operations / seconds / 1e12};
}

void print_figures() {
  const auto print = [](std::string_view name, double value) {
    fmt::print("{{\"name\": \"{}\", \"value\": {:.1f}}}\n", name, value);
  };
  const auto by_blocks = [](const Projection& projection, int rows) {
    return rates_of({&projection, 1}, Scaling::kBlocks, rows);
  };
  print("gemm_block_fp8", by_blocks({"blocks", 7168, 16384, Writer::kNorm}, 4096).teraflop_s);
  print("attention_prefill", time_attention({std::vector(4, 4096), false}).teraflop_s);
  print("attention_decode", time_attention({std::vector(64, 2048), true}).gigabytes_s);
  print("attention_decode_fp8", time_attention({std::vector(64, 2048), true, true}).gigabytes_s);
  print("attention_decode_uneven", time_attention(uneven_decode()).gigabytes_s);
  print("latent_16_heads", time_latent_decode(16, 1).gigabytes_s);
  print("latent_128_heads", time_latent_decode(128, 2).teraflop_s);
  print("grouped_fp8_contiguous", by_blocks(deepgemm_experts(4), 8192).teraflop_s);
  print("grouped_fp8_masked", by_blocks(deepgemm_experts(16), 32).gigabytes_s);
  for (const int rows : {8, 64, 512}) {
    print(fmt::format("grouped_bf16_{}", rows),
          rates_of(qwen_experts(128), Scaling::kNone, rows).teraflop_s);
  }
}

bool run(const std::vector<std::string>& words) {
  if (words.size() == 1 && words[0] == "attention") {
    print_attention();
  } else if (words.size() == 1 && words[0] == "heads") {
    print_head_sizes();
  } else if (words.size() == 1 && (words[0] == "experts" || words[0] == "experts-plans")) {
    print_experts(words[0] == "experts-plans");
  } else if (words.size() == 1 && words[0] == "latent") {
    print_latent();
  } else if (words.size() == 1 && words[0] == "delta") {
    print_delta();
  } else if (words.size() == 1 && words[0] == "dispatch") {
    for (const int ranks : {2, 4}) {
      fmt::print("{} ranks {:8.2f} us\n", ranks, seconds_to_dispatch_and_combine(ranks) * 1e6);
    }
  } else if (words.size() == 1 && words[0] == "overlap") {
    print_overlap();
  } else if (words.size() == 1 && words[0] == "figures") {
    print_figures();
  } else if (words.size() > 2 && (words[0] == "gemm" || words[0] == "gemm-plans")) {
    const auto* form = std::ranges::find(kForms, words[1]);
    if (form == kForms.end()) return false;
    std::vector<int> rows;
    for (const std::string& word : std::span(words).subspan(2)) rows.push_back(std::stoi(word));
    print_products(static_cast<Scaling>(form - kForms.begin()), rows, words[0] == "gemm-plans");
  } else {
    return false;
  }
  return true;
}

}  // namespace
}  // namespace warploom::cuda

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // A sweep that is cut short keeps its lines.
  try {
    if (warploom::cuda::run({argv + 1, argv + argc})) return 0;
    fmt::print(stderr, "{}", warploom::cuda::kUsage);
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
