#include "cuda/kernel_sets.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>

#include "cuda/kernels/delta.h"
#include "cuda/kernels/portable/attention.h"
#include "cuda/portable_gemm.h"

namespace warploom::cuda {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr KernelSet kTuring{"turing", true, 75, 75, 75};
constexpr KernelSet kAmpere{"ampere", true, 80, 80, 87};
constexpr KernelSet kAda{"ada", true, 89, 89, 89};
constexpr KernelSet kHopper{"hopper", false, 90, 90, 90};
constexpr KernelSet kPortable{"portable", true, 90, 90, 90};
constexpr KernelSet kBlackwell{"blackwell", true, 90, 100, 121};
constexpr std::array kAll{kTuring, kAmpere, kAda, kHopper, kPortable, kBlackwell};

CardKind h100() { return {"H100", 90, 227 << 10}; }

TEST(KernelSets, EachCardGetsItsOwnWithoutAWarning) {
  for (const auto& [card, name] : {std::pair{75, "turing"},
                                   {80, "ampere"},
                                   {86, "ampere"},
                                   {87, "ampere"},
                                   {89, "ada"},
                                   {90, "hopper"},
                                   {100, "blackwell"},
                                   {121, "blackwell"}}) {
    const KernelChoice choice = choose_kernels(kAll, {"card", card, 12345}, "auto");
    EXPECT_EQ(choice.set->name, name);
    EXPECT_EQ(choice.kernels.shared_bytes, 12345);
    EXPECT_EQ(choice.kernels.has_bfloat16(), card != 75);
    EXPECT_EQ(choice.kernels.has_float8(), card >= 89);
    EXPECT_EQ(choice.warning, "");
  }
}

TEST(KernelSets, ALaterCardHasTheDriverCompileThePortableOnes) {
  const KernelChoice choice = choose_kernels(kAll, {"Next", 140, 1}, "auto");
  EXPECT_TRUE(choice.kernels.are_portable);
  EXPECT_EQ(choice.kernels.level, 90);
  EXPECT_THAT(choice.warning, HasSubstr("the driver compiles"));
}

TEST(KernelSets, AWrongBundleNamesTheRightOne) {
  const std::array hopper{kHopper, kPortable};
  EXPECT_THAT([&] { choose_kernels(hopper, {"RTX 3090", 86, 1}, "auto"); },
              ThrowsMessage<UnfitGpuError>(
                  AllOf(HasSubstr("no kernels for RTX 3090 (sm_86)"), HasSubstr("the ampere or"))));
  const KernelChoice slower = choose_kernels({&kTuring, 1}, {"RTX 4090", 89, 1}, "auto");
  EXPECT_EQ(slower.set, &kTuring);
  EXPECT_THAT(slower.warning, HasSubstr("the ada or"));
  EXPECT_THAT([] { choose_kernels(kAll, {"V100", 70, 1}, "auto"); },
              ThrowsMessage<UnfitGpuError>(HasSubstr("older than Turing")));
}

TEST(KernelSets, ACardImitatesAnotherWithinItsSharedMemory) {
  EXPECT_EQ(choose_kernels(kAll, h100(), "portable").set->name, "portable");
  for (const auto& [wish, level, kib] : {std::tuple{"sm_75", 75, 64},
                                         {"sm_80", 80, 163},
                                         {"sm_86", 80, 99},
                                         {"sm_89", 89, 99},
                                         {"sm_120", 90, 99}}) {
    const GpuKernels kernels = choose_kernels(kAll, h100(), wish).kernels;
    EXPECT_TRUE(kernels.are_portable);
    EXPECT_EQ(kernels.level, level);
    EXPECT_EQ(kernels.shared_bytes, kib << 10);
  }
  EXPECT_EQ(choose_kernels(kAll, {"3090", 86, 99 << 10}, "sm_80").kernels.shared_bytes, 99 << 10);
}

TEST(KernelSets, RefusesAWishThatCannotBeMet) {
  const auto refusal = [](std::string_view text) {
    return ThrowsMessage<UnfitGpuError>(HasSubstr(text));
  };
  EXPECT_THAT([] { choose_kernels(kAll, h100(), "fast"); },
              refusal("one of auto, portable, sm_75"));
  EXPECT_THAT([] { choose_kernels(kAll, {"T4", 75, 1}, "sm_89"); }, refusal("lacks"));
  EXPECT_THAT([] { choose_kernels({&kTuring, 1}, h100(), "sm_80"); }, refusal("--arch ampere"));
}

TEST(KernelSets, NameADriverThatIsTooOld) {
  EXPECT_THAT([] { check_driver_version(12080); },
              testing::ThrowsMessage<UnfitGpuError>(testing::AllOf(
                  testing::HasSubstr("supports CUDA 12.8"), testing::HasSubstr("release 580"))));
  EXPECT_NO_THROW(check_driver_version(13000));
  EXPECT_NO_THROW(check_driver_version(14010));
}

TEST(KernelSets, EveryKernelFitsEveryCard) {
  for (const char* wish : {"sm_75", "sm_86", "sm_89", "sm_120"}) {
    const GpuShape gpu{40, choose_kernels(kAll, h100(), wish).kernels};
    const int most = gpu.kernels.shared_bytes;
    for (const Quantization kind : {Quantization::kNone, Quantization::kFloat8, Quantization::kInt8,
                                    Quantization::kMxFloat4, Quantization::kInt4}) {
      const portable::Format format = portable::format_of({.quantization = kind}, gpu.kernels);
      for (const int rows : {1, 16, 100, 8192}) {
        const GemmShape shape{rows, 4096, 4096, {}, false, false, 128, Stack::kOne, 1, 1};
        const portable::Tile tile = portable::plan_tile(shape, format, gpu);
        EXPECT_LE(tile.shared_bytes(gpu.kernels.level), most) << wish;
        EXPECT_EQ(shape.head_rows % tile.rows, 0);
      }
    }
    for (const auto& [keys, values] :
         {std::pair{128, 128}, {192, 128}, {256, 256}, {512, 512}, {576, 512}}) {
      const portable::AttentionTiling tiling{keys, values, gpu.kernels.level};
      EXPECT_LE(tiling.shared_bytes(), most) << wish;
    }
    EXPECT_LE(std::max(sizeof(DeltaPrepareShared), sizeof(DeltaScanPortableShared)), most) << wish;
  }
}

}  // namespace
}  // namespace warploom::cuda
