#include "engine/memory_plan.h"

#include <gtest/gtest.h>

#include <string>

#include "base/error.h"
#include "engine/option_checks.h"

namespace warploom {
namespace {

constexpr size_t kGiB = size_t{1} << 30;
constexpr int kPagesInAGiB = 128;

// Llama-3.1-8B, whose pages take 8 MiB.
ModelInfo llama() {
  return {.vocabulary = 128256,
          .max_positions = 131072,
          .cache = {32, 8, 128},
          .parameters = 8'030'261'248,
          .layer_parameters = 6'979'321'856};
}

CachePlan cache_for(const EngineOptions& options, Device device, size_t free_bytes) {
  return plan_cache(options, plan_backend(options, llama(), device), device, free_bytes);
}

template <typename Call>
void expect_refusal(const Call& call, const std::vector<std::string>& parts) {
  try {
    call();
    ADD_FAILURE() << "no error about " << parts.front();
  } catch (const InputError& error) {
    for (const std::string& part : parts) {
      EXPECT_NE(std::string(error.what()).find(part), std::string::npos) << error.what();
    }
  }
}

TEST(MemoryPlan, ASmallerCardHasSmallerSteps) {
  const auto sizes = [](size_t gigabytes) {
    const StepLimits limits =
        plan_backend({}, llama(), Device::kCuda, gigabytes * 1'000'000'000).limits;
    return std::tuple{limits.slots, limits.rows, limits.outputs};
  };
  EXPECT_EQ(sizes(85), std::tuple(2048, 8192, 2048));
  EXPECT_EQ(sizes(25), std::tuple(512, 2048, 512));
  EXPECT_EQ(sizes(6), std::tuple(128, 2048, 128));
  EXPECT_EQ(sizes(1), std::tuple(64, 2048, 64));
}

TEST(MemoryPlan, KeepsTheStoredDtypeUnlessTheGpuCannotRunIt) {
  ModelInfo model = llama();
  EXPECT_EQ(plan_backend({}, model, Device::kCuda).dtype, DType::kBFloat16);
  model.stored_dtype = DType::kFloat32;
  EXPECT_EQ(plan_backend({}, model, Device::kCpu).dtype, DType::kFloat32);
  EXPECT_EQ(plan_backend({}, model, Device::kCuda).dtype, DType::kFloat16);
  ModelInfo gemma = model;
  gemma.outgrows_float16 = true;
  EXPECT_EQ(plan_backend({}, gemma, Device::kCuda).dtype, DType::kBFloat16);
  EXPECT_EQ(plan_backend({.dtype = DType::kBFloat16}, model, Device::kCuda).dtype,
            DType::kBFloat16);
}

TEST(MemoryPlan, TheGpusCacheTakesWhatIsLeftAndTheCpusAShare) {
  EXPECT_EQ(cache_for({}, Device::kCuda, 50 * kGiB).pages, 50 * kPagesInAGiB);
  EXPECT_EQ(cache_for({.max_model_len = 8192}, Device::kCpu, 40 * kGiB).pages, 10 * kPagesInAGiB);
  EXPECT_EQ(cache_for({}, Device::kCpu, 40 * kGiB).context_tokens, 131072);
}

TEST(MemoryPlan, TakesNoMoreThanTheSequencesAndSomePrefixesCanUse) {
  EXPECT_EQ(cache_for({.max_model_len = 640, .max_num_seqs = 8}, Device::kCuda, 50 * kGiB).pages,
            (8 + 2) * 10);
}

TEST(MemoryPlan, LimitsIdlePagesOnlyInTheCpusDefaultCache) {
  EXPECT_EQ(cache_for({}, Device::kCpu, kGiB).idle_budget, 8);
  EXPECT_EQ(cache_for({.kv_cache_tokens = 8192}, Device::kCpu, kGiB).idle_budget, kUnlimitedIdle);
  EXPECT_EQ(cache_for({}, Device::kCuda, kGiB).idle_budget, kUnlimitedIdle);
}

// Qwen3.5-9B, whose pages take 2 MiB and whose states take 50.25 MiB.
CachePlan hybrid_cache(const EngineOptions& options, Device device, size_t free_bytes) {
  ModelInfo model = llama();
  model.cache = {8, 4, 256};
  model.cache.recurrent_layers = 24;
  model.cache.delta = {16, 32, 128, 128, 4};
  const BackendOptions backend = plan_backend(options, model, device);
  const CachePlan plan = plan_cache(options, backend, device, free_bytes);
  EXPECT_LE(plan.pages * (size_t{2} << 20) + plan.states * (size_t{201} << 18), free_bytes);
  if (device == Device::kCuda) {
    EXPECT_GE(std::min(backend.limits.rows, backend.limits.outputs), plan.slots + kPageTokens - 1);
  }
  return plan;
}

TEST(MemoryPlan, StatesTakeHalfOfTheGpuAndDecideTheDefaultSequences) {
  const CachePlan plan = hybrid_cache({}, Device::kCuda, 50 * kGiB);
  EXPECT_EQ(plan.states, 509);
  EXPECT_EQ(plan.slots, 381);
  EXPECT_EQ(plan.pages, 12811);
  EXPECT_EQ(hybrid_cache({.enable_prefix_caching = false}, Device::kCuda, 50 * kGiB).slots, 509);
  EXPECT_EQ(hybrid_cache({.least_num_seqs = 800}, Device::kCuda, 50 * kGiB).slots, 800);
  EXPECT_EQ(hybrid_cache({.max_num_seqs = 900}, Device::kCuda, 50 * kGiB).states, 902);
  EXPECT_EQ(hybrid_cache({.max_num_batched_tokens = 100}, Device::kCuda, 50 * kGiB).slots, 37);
  EXPECT_EQ(hybrid_cache({.kv_cache_tokens = 32768 * 49}, Device::kCuda, 50 * kGiB).states, 20);
  EXPECT_EQ(hybrid_cache({}, Device::kCpu, 40 * kGiB).idle_states, 5);

  const CachePlan common = common_plan(plan, hybrid_cache({}, Device::kCuda, 10 * kGiB));
  EXPECT_EQ(common.states, 101);
  EXPECT_EQ(common.slots, 75);
  expect_refusal([&] { common_plan(plan, cache_for({}, Device::kCuda, kGiB)); },
                 {"--pipeline-parallel-size"});
}

TEST(MemoryPlan, RefusesWhatLeavesStatesNoRoom) {
  const auto refuses = [](const EngineOptions& options, size_t bytes, const std::string& part) {
    expect_refusal([&] { hybrid_cache(options, Device::kCuda, bytes); }, {part});
  };
  refuses({.max_num_seqs = 2048}, 50 * kGiB, "--max-num-seqs is 2048");
  refuses({.max_num_seqs = 64, .max_num_batched_tokens = 100}, 50 * kGiB, "raise it to 127");
  refuses({.kv_cache_tokens = 32768}, kGiB, "--kv-cache-tokens is 32768");
  refuses({.max_model_len = 32768}, kGiB, "--max-model-len is 32768");
  refuses({}, kGiB / 8, "does not fit");
}

TEST(MemoryPlan, LowersTheDefaultContextToWhatTheCacheHolds) {
  EXPECT_EQ(cache_for({}, Device::kCuda, kGiB).context_tokens, 8192);
  EXPECT_EQ(cache_for({.kv_cache_tokens = 1000}, Device::kCpu, kGiB).context_tokens, 1024);
}

TEST(MemoryPlan, RefusesWhatDoesNotFitWithSizesAndARemedy) {
  expect_refusal(
      [] {
        check_weights_fit(llama(), DType::kFloat32, Quantization::kNone, Device::kCpu, 8 * kGiB);
      },
      {"29.92 GiB", "8.00 GiB", "--dtype bfloat16"});
  expect_refusal([] { cache_for({.max_model_len = 16384}, Device::kCuda, kGiB); },
                 {"--max-model-len is 16384", "2.00 GiB", "8192", "--gpu-memory-utilization"});
  expect_refusal(
      [] { cache_for({.max_model_len = 65, .kv_cache_tokens = 64}, Device::kCpu, kGiB); },
      {"--max-model-len is 65", "raise --kv-cache-tokens"});
  expect_refusal([] { cache_for({.kv_cache_tokens = 8193}, Device::kCpu, kGiB); },
                 {"--kv-cache-tokens is 8193", "lower it to 8192"});
  expect_refusal([] { cache_for({}, Device::kCuda, 1 << 20); }, {"does not fit", "8.0 MiB"});
}

TEST(MemoryPlan, CountsAByteForEachQuantizedWeight) {
  ModelInfo model = llama();
  const auto fitting = [&](Quantization asked, size_t gibibytes) {
    return [&model, asked, gibibytes] {
      check_weights_fit(model, DType::kBFloat16, asked, Device::kCuda, gibibytes * kGiB);
    };
  };
  expect_refusal(fitting(Quantization::kNone, 9), {"14.96 GiB", "use --quantization fp8"});
  EXPECT_NO_THROW(fitting(Quantization::kFloat8, 9)());
  expect_refusal(fitting(Quantization::kFloat8, 8), {"8.46 GiB in 8 bits"});
  model.float8_parameters = model.layer_parameters;
  EXPECT_NO_THROW(fitting(Quantization::kNone, 9)());
}

TEST(MemoryPlan, CountsInt4WithItsScalesAndTheHeadAsTheDeviceHoldsIt) {
  ModelInfo model = llama();
  const Footprint packed{model.layer_parameters, model.layer_parameters / 128 * 68};
  model.integers = {.converted = packed, .head = {size_t{128'256} * 4096}};
  const auto fitting = [&](Quantization asked, Device device) {
    return [&, asked, device] { check_weights_fit(model, DType::kBFloat16, asked, device, kGiB); };
  };
  expect_refusal(fitting(Quantization::kInt4, Device::kCuda), {"5.41 GiB in int4"});
  expect_refusal(fitting(Quantization::kInt4, Device::kCpu), {"4.92 GiB in int4"});
  model.integers = {.int4 = packed};
  expect_refusal(fitting(Quantization::kNone, Device::kCpu), {"5.41 GiB in int4"});
  expect_refusal(fitting(Quantization::kFloat8, Device::kCuda), {"5.41 GiB in int4"});
}

TEST(MemoryPlan, CountsMxfp4InFourBitsAndItsExponentsWhateverIsAsked) {
  const ModelInfo gpt_oss{.parameters = 20'914'757'184,
                          .layer_parameters = 19'747'307'520,
                          .mxfp4_parameters = 19'110'297'600};
  const auto fitting = [&](Quantization asked) {
    return [&, asked] { check_weights_fit(gpt_oss, DType::kBFloat16, asked, Device::kCuda, kGiB); };
  };
  expect_refusal(fitting(Quantization::kNone), {"12.82 GiB in mxfp4"});
  expect_refusal(fitting(Quantization::kFloat8), {"12.22 GiB in mxfp4"});
}

TEST(MemoryPlan, PassesOnExpertsAndLatentsAndRefusesAnFp8CacheOfThose) {
  ModelInfo model = llama();
  model.family = "deepseek_v2";
  model.cache = {27, 1, 576, LatentShape{512, 64, 128, 128}};
  model.experts = {64, 6};
  const BackendOptions planned = plan_backend({}, model, Device::kCuda);
  EXPECT_EQ(planned.experts.experts, 64);
  EXPECT_EQ(planned.experts.top_k, 6);
  EXPECT_EQ(plan_cache({}, planned, Device::kCuda, kGiB).pages, kGiB / (27 * 576 * 2 * 64));
  expect_refusal([&] { check_model_options({.float8_cache = true}, model); },
                 {"--kv-cache-dtype is fp8", "deepseek_v2 has latent attention"});
}

TEST(MemoryPlan, AnFp8CacheHoldsNearlyTwiceTheTokens) {
  // A head's 128 values take 130 bytes with their scale, against 256.
  EXPECT_EQ(cache_for({.float8_cache = true}, Device::kCuda, kGiB).pages, kPagesInAGiB * 256 / 130);
  expect_refusal(
      [] {
        cache_for({.float8_cache = true, .max_model_len = 65, .kv_cache_tokens = 64}, Device::kCpu,
                  kGiB);
      },
      {"takes 8.1 MiB", "has 4.1 MiB"});
}

TEST(MemoryPlan, RefusesOptionsOutOfRange) {
  const auto refuses = [](const EngineOptions& options, const std::string& flag) {
    expect_refusal([&] { check_model_options(options, llama()); }, {flag});
  };
  refuses({.max_model_len = 131073}, "--max-model-len");
  refuses({.max_num_seqs = 0}, "--max-num-seqs");
  refuses({.max_num_batched_tokens = -1}, "--max-num-batched-tokens");
  refuses({.kv_cache_tokens = int64_t{1} << 40}, "--kv-cache-tokens");
  refuses({.threads = 0}, "--threads");
  refuses({.gpu_memory_utilization = 1.5}, "--gpu-memory-utilization");
}

}  // namespace
}  // namespace warploom
