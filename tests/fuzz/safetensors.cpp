// The input is a file of safetensors, or only a header whose tensors are then laid out and filled.
// It is read as a matrix `w.weight` of some sizes, in whatever way that is quantized.
#include "checkpoint/safetensors.h"

#include <nlohmann/json.hpp>
#include <random>

#include "base/digest.h"
#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "fuzz/targets.h"

namespace warploom::fuzz {
namespace {

constexpr size_t kMostBytes = 1 << 16;

std::vector<uint64_t> numbers_in(const nlohmann::json& list) {
  std::vector<uint64_t> numbers;
  for (const nlohmann::json& item : list) {
    if (item.is_number_unsigned()) numbers.push_back(item);
  }
  return numbers;
}

size_t bytes_of(const nlohmann::json& entry) {
  const std::string dtype = entry.at("dtype");
  size_t bytes = dtype.ends_with("64") ? 8 : dtype.ends_with("32") ? 4 : 1 + dtype.ends_with("16");
  for (const size_t size : numbers_in(entry.at("shape"))) {
    bytes = std::min(bytes * std::min(size, kMostBytes), kMostBytes);
  }
  return bytes;
}

// An entry's "fill" has the words that its data repeats. Without it, the data is noise.
std::string file_around(nlohmann::json header, uint64_t seed) {
  std::minstd_rand random(seed);
  std::string data;
  for (nlohmann::json& entry : header) {
    const size_t start = data.size();
    const std::vector<uint64_t> fill = numbers_in(entry.value("fill", nlohmann::json::array()));
    std::vector<uint32_t> words(bytes_of(entry) / 4 + 1);
    for (size_t i = 0; i < words.size(); ++i) {
      words[i] = fill.empty() ? random() : fill[i % fill.size()];
    }
    data.append(reinterpret_cast<const char*>(words.data()), bytes_of(entry));
    entry.emplace("data_offsets", nlohmann::json::array({start, data.size()}));
  }
  const std::string text = header.dump();
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text + data;
}

std::string file_of(std::string_view input) {
  try {
    return file_around(nlohmann::json::parse(input), digest_of(std::as_bytes(std::span(input))));
  } catch (const nlohmann::json::exception&) {
    return std::string(input);
  }
}

void read_in_every_way(const MatrixSource& matrix) {
  const size_t values = size_t{1} * matrix.rows * matrix.cols;
  matrix.read(0, matrix.rows, DType::kFloat32, std::vector<float>(values).data());
  if (matrix.scale) {
    const bool by_blocks = matrix.scaling == Scaling::kBlocks;
    matrix.scale(matrix.rows - 1, by_blocks ? (matrix.cols - 1) / kFloat8Block : 0);
  }
  if (matrix.read_mx) {
    matrix.read_mx(0, matrix.rows, std::vector<uint8_t>(values / 2).data(),
                   std::vector<uint8_t>(values / kMxBlock).data());
  }
  if (matrix.read_int8) {
    matrix.read_int8(0, matrix.rows, std::vector<int8_t>(values).data(),
                     std::vector<float>(matrix.rows).data());
  }
  if (const Int4Source& int4 = matrix.int4; int4.read) {
    const size_t groups = size_t{1} * matrix.rows * int4.form.groups();
    int4.read(0, matrix.rows, std::vector<uint8_t>(matrix.rows * int4.form.places / 2).data(),
              std::vector<float>(groups).data(), std::vector<uint8_t>(groups).data());
  }
}

}  // namespace

void safetensors(std::string_view input) {
  using Kind = TensorSpec::Kind;
  const std::filesystem::path path = write_scratch("safetensors/model.safetensors", file_of(input));
  const TensorSpec plain{"w.weight", Kind::kMatrix, 8, 64};
  const std::vector<TensorSpec> specs{
      plain,
      plain.with({2, 4}, {32, 32}),
      {"w.weight", Kind::kMatrix, 3, 40},
      {"w.weight", Kind::kTransposed, 8, 64},
      {"w.weight", Kind::kTransposed, 4, 64, TensorPart{1, 2, 1, 2}}};
  for (const TensorSpec& spec : specs) {
    try {
      const Checkpoint checkpoint(path.parent_path(), {});
      checkpoint.digest();
      checkpoint.main_dtype();
      checkpoint.account_for({&spec, 1});
      read_in_every_way(checkpoint.matrix(spec));
    } catch (const InputError&) {
      continue;
    }
  }
}

}  // namespace warploom::fuzz
