#include "checkpoint/integer_matrix.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <utility>

namespace warploom {
namespace {

constexpr int kChunkRows = 16;

void unpack(const uint8_t* __restrict pairs, size_t places, uint8_t* __restrict codes) {
  for (size_t i = 0; i < places / 2; ++i) {
    codes[2 * i] = pairs[i] & 15;
    codes[2 * i + 1] = pairs[i] >> 4;
  }
}

void read_values(const Int4Source& source, size_t cols, int first_row, int rows, DType dtype,
                 std::byte* out) {
  const size_t places = source.form.places;
  const size_t group = source.form.group;
  const size_t groups = source.form.groups();
  std::vector<uint8_t> codes(places);
  std::vector<float> by_place(places);
  std::vector<float> by_column(cols);
  const Int4Rows read(source, first_row, rows);
  for (int row = 0; row < rows; ++row, out += cols * size_of(dtype)) {
    unpack(&read.codes[row * places / 2], places, codes.data());
    for (size_t g = 0; g < groups; ++g) {
      const float scale = read.scales[row * groups + g];
      const int zero = read.zeros[row * groups + g];
      const size_t end = std::min(places, (g + 1) * group);
      for (size_t i = g * group; i < end; ++i) {
        by_place[i] = static_cast<float>(codes[i] - zero) * scale;
      }
    }
    for (size_t i = 0; source.form.reorders && i < places; ++i) {
      if (const int col = (*source.order)[i]; col >= 0) by_column[col] = by_place[i];
    }
    convert((source.form.reorders ? by_column : by_place).data(), DType::kFloat32, out, dtype,
            cols);
  }
}

// Reads another source's places and groups.
class Gather {
 public:
  // For each new one, the old. An empty place has `from.form.places`.
  Gather(Int4Source from, std::vector<int> places, std::vector<int> groups)
      : from_(std::move(from)), places_(std::move(places)), groups_(std::move(groups)) {
    const auto breaks = [](int a, int b) { return b != a + 1; };
    is_run_ = places_.front() % 2 == 0 && places_.back() < from_.form.places &&
              std::ranges::adjacent_find(places_, breaks) == places_.end();
  }

  void read(int first_row, int rows, uint8_t* codes, float* scales, uint8_t* zeros) const {
    const Int4Rows old(from_, first_row, rows);
    const size_t old_places = from_.form.places;
    const size_t old_groups = from_.form.groups();
    const size_t bytes = places_.size() / 2;
    const int* places = places_.data();
    std::vector<uint8_t> buffer(old_places + 1);
    uint8_t* unpacked = buffer.data();
    for (int row = 0; row < rows; ++row, codes += bytes) {
      for (const int group : groups_) {
        *scales++ = old.scales[row * old_groups + group];
        *zeros++ = old.zeros[row * old_groups + group];
      }
      const uint8_t* pairs = &old.codes[row * old_places / 2];
      if (is_run_) {
        std::memcpy(codes, pairs + places[0] / 2, bytes);
        continue;
      }
      unpack(pairs, old_places, unpacked);
      for (size_t i = 0; i < bytes; ++i) {
        codes[i] = unpacked[places[2 * i]] | unpacked[places[2 * i + 1]] << 4;
      }
    }
  }

 private:
  Int4Source from_;
  std::vector<int> places_;
  std::vector<int> groups_;
  bool is_run_ = false;
};

Int4Source gathered(Gather gather, const Int4Form& form, std::vector<int32_t> order) {
  Int4Source source{form};
  if (form.reorders) source.order = std::make_shared<const std::vector<int32_t>>(std::move(order));
  source.read = [shared = std::make_shared<const Gather>(std::move(gather))](auto... arguments) {
    shared->read(arguments...);
  };
  return source;
}

}  // namespace

Int4Rows::Int4Rows(const Int4Source& source, int first_row, int rows)
    : codes(static_cast<size_t>(rows) * source.form.places / 2),
      scales(static_cast<size_t>(rows) * source.form.groups()),
      zeros(scales.size()) {
  source.read(first_row, rows, codes.data(), scales.data(), zeros.data());
}

MatrixSource int4_matrix(int rows, int cols, Int4Source codes) {
  MatrixSource source{.rows = rows, .cols = cols, .int4 = std::move(codes)};
  source.read = [int4 = source.int4, cols](int first_row, int count, DType dtype, void* out) {
    for (int done = 0; done < count; done += kChunkRows) {
      read_values(int4, cols, first_row + done, std::min(count - done, kChunkRows), dtype,
                  static_cast<std::byte*>(out) + size_of(dtype) * cols * done);
    }
  };
  return source;
}

MatrixSource int8_matrix(int rows, int cols, decltype(MatrixSource::read_int8) read_int8) {
  MatrixSource source{.rows = rows, .cols = cols, .read_int8 = std::move(read_int8)};
  source.read = [read = source.read_int8, cols](int first_row, int count, DType dtype, void* out) {
    std::vector<int8_t> codes(static_cast<size_t>(kChunkRows) * cols);
    std::vector<float> scales(kChunkRows);
    std::vector<float> values(cols);
    for (int row = 0; row < count; ++row) {
      const size_t at = row % kChunkRows;
      if (at == 0) {
        read(first_row + row, std::min(count - row, kChunkRows), codes.data(), scales.data());
      }
      const float scale = scales[at];
      for (int i = 0; i < cols; ++i) values[i] = static_cast<float>(codes[at * cols + i]) * scale;
      convert(values.data(), DType::kFloat32,
              static_cast<std::byte*>(out) + size_of(dtype) * cols * row, dtype, cols);
    }
  };
  return source;
}

std::vector<Int4Column> int4_columns(const Int4Source& source, int cols) {
  const Int4Form& form = source.form;
  std::vector<Int4Column> columns(cols);
  for (int place = 0; place < form.places; ++place) {
    const int col = form.reorders ? (*source.order)[place] : place;
    if (col >= 0 && col < cols) columns[col] = {place, place / form.group};
  }
  return columns;
}

Int4Source int4_of_columns(const Int4Source& from, std::span<const Int4Column> columns) {
  std::vector<std::vector<int32_t>> members(from.form.groups());
  for (int col = 0; const Int4Column& column : columns) members[column.group].push_back(col++);
  std::erase_if(members, [](const auto& cols) { return cols.empty(); });
  const auto count = [](const auto& cols) { return static_cast<int>(cols.size()); };
  int group = members.size() == 1 ? round_up(count(columns), kInt4Unit) : 0;
  for (size_t i = 0; i + 1 < members.size(); ++i) group = std::gcd(group, count(members[i]));
  if (group % kInt4Unit != 0) group = kInt4Unit;

  std::vector<int32_t> order;
  for (const std::vector<int32_t>& cols : members) {
    order.insert(order.end(), cols.begin(), cols.end());
    order.resize(round_up(count(order), kInt4Unit), -1);
  }
  const Int4Form form{count(order), group,
                      order.size() != columns.size() || !std::ranges::is_sorted(order)};
  std::vector<int> places(form.places);
  std::vector<int> groups(form.groups());
  for (int i = 0; i < form.places; ++i) {
    places[i] = order[i] < 0 ? from.form.places : columns[order[i]].place;
  }
  for (size_t i = 0; i < groups.size(); ++i) groups[i] = columns[order[i * group]].group;
  return gathered({from, std::move(places), std::move(groups)}, form, std::move(order));
}

Int4Form common_form(const Int4Form& a, const Int4Form& b) {
  // A lone group has no edge to keep.
  const int group = std::gcd(a.groups() > 1 ? a.group : 0, b.groups() > 1 ? b.group : 0);
  const int places = std::max(a.places, b.places);
  return {places, group > 0 ? group : places, a.reorders || b.reorders};
}

Int4Source reformed(const Int4Source& from, const Int4Form& form) {
  if (form == from.form) return from;
  const int old_places = from.form.places;
  std::vector<int> places(form.places, old_places);
  std::iota(places.begin(), places.begin() + old_places, 0);
  std::vector<int32_t> order = from.form.reorders ? *from.order : places;
  order.resize(old_places);
  order.resize(form.places, -1);
  std::vector<int> groups(form.groups());
  for (int i = 0; i < form.groups(); ++i) {
    groups[i] = std::min(i * form.group, old_places - 1) / from.form.group;
  }
  return gathered({from, std::move(places), std::move(groups)}, form, std::move(order));
}

}  // namespace warploom
