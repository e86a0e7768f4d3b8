// A scratch model folder for one test.
#pragma once

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <functional>
#include <initializer_list>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "base/dtype.h"
#include "base/error.h"

namespace warploom {

// Its values count up from `first`.
struct TestTensor {
  std::string name;
  std::vector<size_t> shape;
  float first = 0;
  DType dtype = DType::kFloat32;
};

struct RawTensor {
  std::string name;
  std::string dtype;
  std::vector<size_t> shape;
  std::string bytes;
};

inline RawTensor raw(const TestTensor& tensor) {
  const auto& [name, shape, first, dtype] = tensor;
  std::vector<float> values(std::reduce(shape.begin(), shape.end(), size_t{1}, std::multiplies()));
  std::iota(values.begin(), values.end(), first);
  std::string bytes(values.size() * size_of(dtype), '\0');
  convert(values.data(), DType::kFloat32, bytes.data(), dtype, values.size());
  const char* spelling = dtype == DType::kFloat32   ? "F32"
                         : dtype == DType::kFloat16 ? "F16"
                                                    : "BF16";
  return {name, spelling, shape, bytes};
}

inline std::string safetensors_bytes(const std::string& header, const std::string& data) {
  std::string bytes;
  for (int i = 0; i < 8; ++i) bytes += static_cast<char>(uint64_t{header.size()} >> (8 * i));
  return bytes + header + data;
}

// The header is not padded, so the data is rarely aligned.
inline std::string raw_safetensors_bytes(const std::vector<RawTensor>& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const auto& [name, dtype, shape, bytes] : tensors) {
    header += fmt::format(R"(,"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", name,
                          dtype, fmt::join(shape, ","), data.size(), data.size() + bytes.size());
    data += bytes;
  }
  return safetensors_bytes(header + "}", data);
}

inline std::string safetensors_bytes(const std::vector<TestTensor>& tensors) {
  std::vector<RawTensor> stored(tensors.size());
  std::ranges::transform(tensors, stored.begin(), raw);
  return raw_safetensors_bytes(stored);
}

inline std::vector<float> read_rows(const MatrixSource& source, int first_row, int rows,
                                    DType dtype) {
  std::vector<float> values(static_cast<size_t>(rows) * source.cols);
  std::vector<std::byte> bytes(values.size() * size_of(dtype), std::byte{0xff});
  source.read(first_row, rows, dtype, bytes.data());
  convert(bytes.data(), dtype, values.data(), DType::kFloat32, values.size());
  return values;
}

// Whether `call` throws an InputError whose message has all of `parts`.
inline testing::AssertionResult refused(const std::function<void()>& call,
                                        std::initializer_list<std::string_view> parts) {
  try {
    call();
  } catch (const InputError& error) {
    const std::string_view message = error.what();
    for (const std::string_view part : parts) {
      if (message.find(part) != std::string_view::npos) continue;
      return testing::AssertionFailure() << '"' << part << "\" is not in: " << message;
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "it was accepted";
}

class FolderTest : public testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directories(folder_); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  const std::filesystem::path& folder() const { return folder_; }

  std::filesystem::path write(const std::string& name, const std::string& bytes) const {
    std::filesystem::remove(folder_ / name);  // The old file may still be mapped.
    std::ofstream(folder_ / name, std::ios::binary) << bytes;
    return folder_ / name;
  }

 private:
  std::filesystem::path folder_ = std::filesystem::temp_directory_path() /
                                  fmt::format("warploom-test-{:x}", std::random_device()());
};

}  // namespace warploom
