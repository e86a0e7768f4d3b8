#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <limits>
#include <numeric>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "base/dtype.h"
#include "base/error.h"
#include "base/excerpt.h"
#include "base/float8.h"
#include "base/os.h"
#include "base/random_id.h"
#include "base/thread_pool.h"

namespace warploom {
namespace {

struct Format {
  DType dtype;
  int mantissa_bits;
  int bias;

  int infinity() const { return (2 * bias + 1) << mantissa_bits; }

  // IEEE 754's definition, for a positive value. infinity() reads as the next power of two.
  double value(int bits) const {
    const int exponent = bits >> mantissa_bits;
    const int mantissa = bits % (1 << mantissa_bits) + (exponent > 0 ? 1 << mantissa_bits : 0);
    return std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  }

  int round(float from) const {
    uint16_t bits = 0;
    convert(&from, DType::kFloat32, &bits, dtype, 1);
    return bits;
  }
};

constexpr Format kFormats[] = {{DType::kFloat16, 10, 15}, {DType::kBFloat16, 7, 127}};
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// E4M3 is IEEE 754's scheme, but for its last binade, which holds numbers up to 448 and one NaN.
constexpr Format kE4M3{DType::kFloat8, 3, 7};
constexpr int kLargestCode = 0x7e;

TEST(Float8, WidensEveryCodeExactly) {
  ASSERT_EQ(kE4M3.value(kLargestCode), kLargestFloat8);
  for (int code = 0; code < 256; ++code) {
    const float value = to_float(Float8{static_cast<uint8_t>(code)});
    const int magnitude = code % 128;
    EXPECT_EQ(std::signbit(value), code >= 128) << code;
    EXPECT_EQ(std::isnan(value), magnitude > kLargestCode) << code;
    if (magnitude <= kLargestCode) {
      EXPECT_EQ(std::abs(value), kE4M3.value(magnitude)) << code;
    }
  }
}

TEST(Float8, RoundsToTheNearestCodeAndTiesToEven) {
  for (const int sign : {0, 0x80}) {
    const auto round = [&](float value) { return kE4M3.round(sign == 0 ? value : -value) - sign; };
    for (int code = 0; code < kLargestCode; ++code) {
      const auto middle = static_cast<float>((kE4M3.value(code) + kE4M3.value(code + 1)) / 2);
      EXPECT_EQ(round(static_cast<float>(kE4M3.value(code))), code);
      EXPECT_EQ(round(std::nextafter(middle, 0.0F)), code);
      EXPECT_EQ(round(middle), code + code % 2);
      EXPECT_EQ(round(std::nextafter(middle, kInfinity)), code + 1);
    }
    for (const float large : {448.0F, 464.0F, 465.0F, 480.0F, 512.0F, 3e38F, kInfinity}) {
      EXPECT_EQ(round(large), kLargestCode) << large;
    }
    EXPECT_EQ(round(std::numeric_limits<float>::denorm_min()), 0);
    EXPECT_EQ(round(std::numeric_limits<float>::quiet_NaN()), 0x7f);
  }
}

TEST(Convert, WidensEveryValueExactly) {
  std::vector<uint16_t> bits(0x10000);
  std::iota(bits.begin(), bits.end(), 0);
  std::vector<float> wide(bits.size());
  for (const Format& format : kFormats) {
    convert(bits.data(), format.dtype, wide.data(), DType::kFloat32, bits.size());
    for (int i = 0; i < format.infinity(); ++i) {
      ASSERT_EQ(wide[i], format.value(i)) << i;
      ASSERT_EQ(wide[i + 0x8000], -format.value(i)) << i;
    }
    EXPECT_EQ(wide[format.infinity()], kInfinity);
    for (int i = format.infinity() + 1; i < 0x8000; ++i) ASSERT_TRUE(std::isnan(wide[i])) << i;
  }
}

TEST(Convert, RoundsToNearestEven) {
  for (const Format& format : kFormats) {
    for (int i = 0; i < format.infinity(); ++i) {
      const auto middle = static_cast<float>((format.value(i) + format.value(i + 1)) / 2);
      ASSERT_EQ(format.round(-static_cast<float>(format.value(i))), i + 0x8000);
      ASSERT_EQ(format.round(std::nextafter(middle, 0.0F)), i);
      ASSERT_EQ(format.round(middle), i + i % 2);
      ASSERT_EQ(format.round(std::nextafter(middle, kInfinity)), i + 1);
    }
    EXPECT_EQ(format.round(std::numeric_limits<float>::max()), format.infinity());
    EXPECT_EQ(format.round(kInfinity), format.infinity());
    EXPECT_GT(format.round(std::numeric_limits<float>::signaling_NaN()), format.infinity());
  }
}

TEST(ThreadPool, RunsEveryTaskOnceWhetherWorkersSpinOrSleep) {
  ThreadPool pool(3);
  for (int job = 0; job < 2000; ++job) {
    if (job % 500 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(5));
    std::vector<int> runs(job % 9);
    std::atomic<bool> busy[3] = {};
    pool.run(job % 9, [&](int index, int thread) {
      EXPECT_FALSE(busy[thread].exchange(true));
      ++runs[index];
      busy[thread] = false;
    });
    ASSERT_EQ(runs, std::vector<int>(job % 9, 1));
  }
}

TEST(ThreadPool, FinishesTheShareOfAThreadThatIsHeldUp) {
  constexpr int kTasks = 12;
  ThreadPool pool(3);
  for (int held = 0; held < kTasks; ++held) {
    std::atomic<int> done = 0;
    pool.run(kTasks, [&](int index, int) {
      if (index == held) {
        const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
        while (done < kTasks - 1 && std::chrono::steady_clock::now() < deadline) {
          std::this_thread::yield();
        }
        EXPECT_EQ(done, kTasks - 1) << "while task " << held << " ran";
      }
      ++done;
    });
  }
}

TEST(ThreadPool, EndsWhileItsWorkersSleep) {
  for (int round = 0; round < 500; ++round) {
    ThreadPool pool(4);
    std::atomic<int> sum = 0;
    pool.run(5, [&](int index, int) { sum += index; });
    ASSERT_EQ(sum, 10);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

TEST(ThreadPool, RethrowsAndKeepsWorking) {
  ThreadPool pool(2);
  EXPECT_THROW(pool.run(8, [](int index, int) { throw InputError("task {}", index); }), InputError);
  std::atomic<int> sum = 0;
  pool.run(5, [&](int index, int) { sum += index; });
  EXPECT_EQ(sum, 10);
}

TEST(MappedFile, StaysReadableAfterRelease) {
  const std::filesystem::path path = testing::TempDir() + "warploom_mapped_file";
  std::ofstream(path) << std::string(10000, 'a') << 'b';
  const MappedFile file(path);
  std::filesystem::remove(path);
  file.release(file.bytes().subspan(5000));
  ASSERT_EQ(file.bytes().size(), 10001);
  EXPECT_EQ(file.bytes().back(), std::byte{'b'});
  EXPECT_THROW(MappedFile{path.string() + ".missing"}, InputError);
  EXPECT_THROW(MappedFile{path.parent_path()}, InputError);
}

TEST(HostMemory, IsZeroedAndAlignedForHugePages) {
  constexpr size_t kBytes = (3 << 20) + 5;
  HostMemory memory;
  memory = HostMemory(kBytes, HostMemory::Pages::kHuge);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(memory.data()) % (kWindows ? 4096 : 2 << 20), 0);
  EXPECT_EQ(std::count(memory.data(), memory.data() + memory.size(), std::byte{0}), kBytes);
}

TEST(HostMemory, IsZeroAgainAfterDiscard) {
  HostMemory memory(10000, HostMemory::Pages::kSmall);
  std::fill_n(memory.data(), memory.size(), std::byte{1});
  memory.discard();
  EXPECT_EQ(std::count(memory.data(), memory.data() + memory.size(), std::byte{0}), 10000);
}

TEST(OpenFile, HasAUnicodeNameAndOneLockThatLetsOthersRead) {
  const std::string name = "warploom модель 模型 🦙";
  const std::filesystem::path path = testing::TempDir() + name;
  ASSERT_EQ(path.filename().u32string(), U"warploom модель 模型 🦙");
  EXPECT_EQ(path.filename().string(), name);
  std::filesystem::remove(path);
  {
    OpenFile first = open_to_append(path);
    const OpenFile second = open_to_append(path);
    ASSERT_TRUE(first && second);
    EXPECT_TRUE(lock_file(first.get(), /*wait=*/false));
    EXPECT_FALSE(lock_file(second.get(), /*wait=*/false));
    std::fputs("a\n", first.get());
    std::fflush(first.get());
    EXPECT_TRUE(sync_file(first.get()));
    EXPECT_EQ(std::ifstream(path).get(), 'a');
    first.reset();
    EXPECT_TRUE(lock_file(second.get(), /*wait=*/false));
  }
  EXPECT_EQ(MappedFile(path).bytes().size(), 2);
  std::filesystem::remove(path);
}

TEST(Excerpt, IsOneShortLineOfPrintableAscii) {
  EXPECT_EQ(excerpt("a\n\x1b[2J\x7f\xff~"), "a  [2J\?\?~");
  const std::string longest(kExcerptBytes, 'x');
  EXPECT_EQ(excerpt(longest), longest);
  EXPECT_EQ(excerpt(longest + "y"), longest + "...");
}

TEST(RandomId, DrawsEachPlaceFromAllItsCharacters) {
  std::set<std::string> ids;
  for (int i = 0; i < 4000; ++i) ids.insert(random_id("id_", 6, "ab"));
  EXPECT_EQ(ids.size(), 64);
  EXPECT_EQ(*ids.begin(), "id_aaaaaa");
  EXPECT_EQ(*ids.rbegin(), "id_bbbbbb");
}

TEST(Os, ReportsWhatTheProcessMayUse) {
  EXPECT_GE(usable_cores(), 1);
  EXPECT_LE(usable_cores(), std::thread::hardware_concurrency());
  EXPECT_GT(available_memory_bytes(), 0);
  EXPECT_NE(find_library_symbol(kWindows ? "msvcrt.dll" : "libm.so.6", "cos"), nullptr);
  EXPECT_EQ(find_library_symbol("libwarploom_missing.so", "cos"), nullptr);
}

}  // namespace
}  // namespace warploom
