#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <map>
#include <set>
#include <utility>

#include "base/digest.h"
#include "base/error.h"
#include "base/excerpt.h"
#include "checkpoint/cut.h"
#include "checkpoint/dense_weights.h"
#include "checkpoint/integer_weights.h"
#include "checkpoint/mxfp4_weights.h"

namespace warploom {
namespace {

constexpr const char* kMismatchRemedy =
    "check that config.json and the weights come from the same text-generation model";

// Appended to the name of an FP8 weight.
constexpr std::array kScaleSuffixes = {"_scale", "_scale_inv"};
// Calibrated scales of activations and of the cache. We take ours from each token's values.
constexpr std::array kUnusedSuffixes = {".input_scale",  ".activation_scale", ".output_scale",
                                        ".q_scale",      ".k_scale",          ".v_scale",
                                        ".kv_scale",     ".input_zero_point", ".output_zero_point",
                                        ".k_zero_point", ".v_zero_point"};

bool ends_with_any(const std::string& name, const auto& suffixes) {
  return std::ranges::any_of(suffixes, [&](const auto& suffix) { return name.ends_with(suffix); });
}

bool holds_scales(const std::string& name) {
  return ends_with_any(name, kScaleSuffixes) || name.ends_with(".scales");
}

std::vector<uint64_t> stored_shape(const TensorSpec& tensor) {
  const auto rows = static_cast<uint64_t>(tensor.rows);
  const auto cols = static_cast<uint64_t>(tensor.cols);
  std::vector<uint64_t> shape = {cols};
  if (tensor.kind == TensorSpec::Kind::kMatrix) shape = {rows, cols};
  if (tensor.kind == TensorSpec::Kind::kTransposed) shape = {cols, rows};
  if (tensor.kind == TensorSpec::Kind::kTaps) shape = {cols, 1, rows};
  if (tensor.part) {
    shape.back() *= tensor.part->period;
    shape.insert(shape.begin(), tensor.part->slices);
  }
  return shape;
}

}  // namespace

std::optional<std::string> NamingRules::own_name(std::string stored) const {
  for (const auto& [from, to] : renamed_prefixes) {
    // Some trainers wrap a module twice.
    while (stored.starts_with(from)) stored.replace(0, from.size(), to);
  }
  const auto starts_it = [&](const std::string& prefix) {
    return stored.starts_with(prefix) || (optional_prefix + stored).starts_with(prefix);
  };
  if (ends_with_any(stored, ignored_suffixes) || ends_with_any(stored, kUnusedSuffixes) ||
      std::ranges::any_of(ignored_prefixes, starts_it)) {
    return std::nullopt;
  }
  return stored;
}

Checkpoint::Checkpoint(const std::filesystem::path& folder, NamingRules naming)
    : Checkpoint(folder, open_safetensors_folder(folder), std::move(naming)) {}

Checkpoint::Checkpoint(std::filesystem::path origin, StoredTensors tensors, NamingRules naming)
    : folder_(std::move(origin)), naming_(std::move(naming)) {
  for (auto& [name, stored] : tensors) {
    const std::optional<std::string> own = naming_.own_name(name);
    if (own && !stored_.try_emplace(*own, std::move(stored)).second) {
      throw InputError("{}: the weights have {} under two names; {}", folder_.string(),
                       excerpt(*own), kMismatchRemedy);
    }
  }
  for (const auto& [name, stored] : stored_) {  // A matrix waits: it may go straight to a GPU.
    if (stored.shape.size() != 2 || !stored.dtype || holds_scales(name)) stored.fetch();
  }
}

Checkpoint Checkpoint::noise(std::map<std::string, NoiseForm> forms) {
  Checkpoint checkpoint;
  checkpoint.is_noise_ = true;
  checkpoint.noise_forms_ = std::move(forms);
  return checkpoint;
}

const StoredTensor* Checkpoint::find(const std::string& name) const {
  auto found = stored_.find(name);
  if (found == stored_.end() && name.starts_with(naming_.optional_prefix)) {
    found = stored_.find(name.substr(naming_.optional_prefix.size()));
  }
  return found == stored_.end() ? nullptr : &found->second;
}

const StoredTensor& Checkpoint::get(const std::string& name) const {
  if (const StoredTensor* stored = find(name)) return *stored;
  throw InputError("{}: the weights lack {}, which config.json calls for; {}", folder_.string(),
                   name, kMismatchRemedy);
}

const StoredTensor& Checkpoint::get(const TensorSpec& tensor) const {
  const StoredTensor& stored = get(tensor.name);
  dtype_of(tensor, stored);
  if (const std::vector<uint64_t> shape = stored_shape(tensor); stored.shape != shape) {
    throw InputError("{}: {} has shape [{}], but config.json calls for [{}]; {}",
                     stored.path.string(), tensor.name, fmt::join(stored.shape, ", "),
                     fmt::join(shape, ", "), kMismatchRemedy);
  }
  return stored;
}

StoredTensor Checkpoint::slice_of(const TensorSpec& tensor) const {
  StoredTensor stored = get(tensor);
  if (!tensor.part) return stored;
  const size_t bytes = stored.bytes.size() / tensor.part->slices;
  stored.bytes = stored.bytes.subspan(bytes * tensor.part->slice, bytes);
  if (stored.on_gpu != nullptr) stored.on_gpu += bytes * tensor.part->slice;
  return stored;
}

std::string Checkpoint::scales_name(const TensorSpec& tensor) const {
  for (const char* suffix : kScaleSuffixes) {
    if (find(tensor.name + suffix) != nullptr) return tensor.name + suffix;
  }
  throw InputError(
      "{0}: {1} is stored as F8_E4M3, but the weights lack {1}_scale or {1}_scale_inv; "
      "download or quantize the model again",
      folder_.string(), tensor.name);
}

WeightScales Checkpoint::scales(const TensorSpec& tensor) const {
  const std::string name = scales_name(tensor);
  return read_scales(name, *find(name), tensor.rows, tensor.cols);
}

NoiseForm Checkpoint::noise_form(const TensorSpec& tensor) const {
  const auto found = noise_forms_.find(tensor.name);
  return found == noise_forms_.end() ? NoiseForm{} : found->second;
}

bool Checkpoint::holds(const TensorSpec& tensor) const {
  return find(tensor.name) != nullptr || find(tensor.name + kMxCodesSuffix) != nullptr ||
         integer_codes(tensor, std::bind_front(&Checkpoint::find, this)) != nullptr;
}

void Checkpoint::rename(const std::string& from, const std::string& to) {
  for (const char* suffix : {"", kScaleSuffixes[0], kScaleSuffixes[1]}) {
    const StoredTensor* found = find(from + suffix);
    if (found == nullptr) continue;
    if (find(to + suffix) == nullptr) stored_[to + suffix] = *found;
    std::erase_if(stored_, [&](const auto& entry) { return &entry.second == found; });
  }
}

bool Checkpoint::is_float8(const TensorSpec& tensor) const {
  if (is_noise_) return noise_form(tensor).float8 != Scaling::kNone;
  return !is_mxfp4(tensor) && !is_integer(tensor) && get(tensor.whole()).dtype == DType::kFloat8;
}

bool Checkpoint::is_mxfp4(const TensorSpec& tensor) const {
  if (is_noise_) return noise_form(tensor).mxfp4;
  return tensor.part && tensor.kind == TensorSpec::Kind::kTransposed &&
         find(tensor.name + kMxCodesSuffix) != nullptr;
}

bool Checkpoint::is_integer(const TensorSpec& tensor) const {
  if (!is_noise_) return integer_codes(tensor, std::bind_front(&Checkpoint::find, this)) != nullptr;
  const NoiseForm form = noise_form(tensor);
  return form.int8 || form.int4_group > 0;
}

bool Checkpoint::same_bytes(const TensorSpec& a, const TensorSpec& b) const {
  if (is_integer(a) || is_integer(b)) return false;
  const StoredTensor& first = get(a);
  const StoredTensor& second = get(b);
  bool same = first.dtype == second.dtype && first.shape == second.shape;
  if (same && is_float8(a)) same = scales(a) == scales(b);
  if (first.on_gpu != nullptr && first.on_gpu == second.on_gpu) return same;
  first.fetch();
  second.fetch();
  for (size_t done = 0; same && done < first.bytes.size(); done += kChunkBytes) {
    const size_t count = std::min(kChunkBytes, first.bytes.size() - done);
    same = std::memcmp(&first.bytes[done], &second.bytes[done], count) == 0;
    first.release(first.bytes.subspan(done, count));
    second.release(second.bytes.subspan(done, count));
  }
  return same;
}

void Checkpoint::account_for(std::span<const TensorSpec> tensors) const {
  if (is_noise_) return;
  std::set<const StoredTensor*> used;
  for (const TensorSpec& part : tensors) {
    const TensorSpec tensor = part.whole();
    if (is_mxfp4(tensor)) {
      matrix(tensor);  // Checks both.
      used.insert({find(tensor.name + kMxCodesSuffix), find(tensor.name + kMxExponentsSuffix)});
      continue;
    }
    if (is_integer(tensor)) {
      const auto parts =
          integer_parts(tensor, std::bind_front(&Checkpoint::find, this), naming_.packing);
      used.insert(parts.begin(), parts.end());
      continue;
    }
    used.insert(&get(tensor));
    if (!is_float8(tensor)) continue;
    scales(tensor);  // Checks them.
    used.insert(find(scales_name(tensor)));
  }
  for (const auto& [name, stored] : stored_) {
    if (used.contains(&stored) || stored.bytes.empty()) continue;
    throw InputError("{}: {} is left over ({} in all), as config.json has no place for it; {}",
                     stored.path.string(), excerpt(name), stored_.size() - used.size(),
                     kMismatchRemedy);
  }
}

uint64_t Checkpoint::digest() const {
  constexpr size_t kSampleBytes = 1024;
  uint64_t digest = 0;
  for (const auto& [name, tensor] : stored_) {
    const auto sample = tensor.bytes.first(std::min(tensor.bytes.size(), kSampleBytes));
    digest = digest_of(sample, digest);
    tensor.release(sample);
  }
  return digest;
}

std::optional<DType> Checkpoint::main_dtype() const {
  std::map<DType, size_t> values;
  for (const auto& [name, stored] : stored_) {
    if (!stored.dtype || stored.dtype == DType::kFloat8 || holds_scales(name)) continue;
    values[*stored.dtype] += stored.bytes.size() / size_of(*stored.dtype);
  }
  if (values.empty()) return std::nullopt;
  return std::ranges::max_element(values, {}, [](const auto& entry) { return entry.second; })
      ->first;
}

MatrixSource Checkpoint::matrix(const TensorSpec& tensor) const {
  const TensorCut cut = tensor.cut.value_or(TensorCut{0, 0, tensor.rows, tensor.cols});
  MatrixSource source = tensor.cut ? cut_rows(columns(tensor.whole(), {cut.first_col, tensor.cols}),
                                              {cut.first_row, tensor.rows})
                                   : whole_matrix(tensor);
  const StoredTensor* stored = find(tensor.name);
  if (stored == nullptr || stored->on_gpu == nullptr || is_integer(tensor)) return source;
  source.read = [fetch = stored->fetch, read = source.read](auto... arguments) {
    fetch();
    read(arguments...);
  };
  if (tensor.kind != TensorSpec::Kind::kMatrix) return source;
  source.on_gpu = [data = slice_of(tensor.whole()).on_gpu, dtype = dtype_of(tensor, *stored),
                   cut](int row) {
    const size_t stride = size_of(dtype) * cut.cols;
    return GpuRows{data + stride * (cut.first_row + row) + size_of(dtype) * cut.first_col, stride,
                   dtype};
  };
  return source;
}

MatrixSource Checkpoint::columns(const TensorSpec& tensor, Share cols) const {
  MatrixSource part = cut_columns(whole_matrix(tensor), cols);
  if (is_noise_ || tensor.kind != TensorSpec::Kind::kMatrix || cols.count == tensor.cols ||
      is_integer(tensor)) {
    return part;
  }
  // Only codes that are to be scaled must pass through whole rows.
  part.read = [through_rows = part.read, stored = *get(tensor).dtype,
               direct = dense_columns(tensor, slice_of(tensor), cols).read](
                  int first_row, int rows, DType dtype, void* out) {
    const bool scales = stored == DType::kFloat8 && dtype != stored;
    (scales ? through_rows : direct)(first_row, rows, dtype, out);
  };
  return part;
}

MatrixSource Checkpoint::whole_matrix(const TensorSpec& tensor) const {
  if (is_noise_) return noise_matrix(tensor, noise_form(tensor));
  if (is_mxfp4(tensor)) {
    return stored_mx_matrix(tensor, get(tensor.name + kMxCodesSuffix),
                            get(tensor.name + kMxExponentsSuffix));
  }
  if (is_integer(tensor)) {
    return stored_integer_matrix(tensor, std::bind_front(&Checkpoint::find, this), naming_.packing);
  }
  if (is_float8(tensor)) return scaled_matrix(dense_matrix(tensor, get(tensor)), scales(tensor));
  const StoredTensor stored = slice_of(tensor);
  if (tensor.kind == TensorSpec::Kind::kTransposed || tensor.kind == TensorSpec::Kind::kTaps) {
    return transposed_matrix(tensor, stored);
  }
  if (!tensor.part || tensor.kind == TensorSpec::Kind::kMatrix) return dense_matrix(tensor, stored);
  // A bias lies like the weights of one input.
  return transposed_matrix({tensor.name, tensor.kind, tensor.cols, 1, tensor.part}, stored);
}

std::vector<float> Checkpoint::floats(const TensorSpec& tensor) const {
  std::vector<float> all(tensor.whole().values());
  const MatrixSource source = matrix(tensor.whole());
  source.read(0, source.rows, DType::kFloat32, all.data());
  const float offset = is_noise_ && tensor.kind == TensorSpec::Kind::kScale ? 1 : 0;
  if (offset != 0 || tensor.offset != 0 || tensor.factor != 1) {
    for (float& value : all) value = (value + offset) * tensor.factor + tensor.offset;
  }
  if (!tensor.cut) return all;
  std::vector<float> values;
  for (ptrdiff_t row = 0; row < tensor.rows; ++row) {
    const auto first =
        all.begin() + (tensor.cut->first_row + row) * tensor.cut->cols + tensor.cut->first_col;
    values.insert(values.end(), first, first + tensor.cols);
  }
  return values;
}

}  // namespace warploom
