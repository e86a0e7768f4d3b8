#include "cpu/collectives.h"

#include <utility>

#include "cpu/matrices.h"

namespace warploom::cpu {
namespace {

size_t row_bytes(const Matrix& matrix) { return size_of(matrix.dtype) * matrix.cols; }

Matrix columns_for(const Group& group, int member, const Matrix& matrix) {
  const Share share = columns_of(matrix.cols, group.size(), member);
  return matrix.columns(share.first, share.count);
}

template <typename Visit>
void for_each_other(const Group& group, const Visit& visit) {
  for (int i = 1; i < group.size(); ++i) visit((group.index() + i) % group.size());
}

}  // namespace

void append_rows(const Matrix& matrix, Share rows, Message& message) {
  for (int row = rows.first; row < rows.end(); ++row) {
    const auto* bytes = static_cast<const std::byte*>(rows_from(matrix, row).data);
    message.insert(message.end(), bytes, bytes + row_bytes(matrix));
  }
}

Matrix rows_in(Message& message, const Matrix& like) {
  const auto rows = static_cast<int>(message.size() / row_bytes(like));
  return {message.data(), like.dtype, rows, like.cols, like.cols};
}

void copy_rows(const Matrix& from, const Matrix& to, Share to_rows) {
  if (from.rows < to_rows.count) throw Error("a rank sent fewer rows than the step has");
  for (int row = 0; row < to_rows.count; ++row) {
    convert(rows_from(from, row).data, from.dtype, rows_from(to, to_rows.first + row).data,
            to.dtype, to.cols);
  }
}

void send_rows(const Group& group, int member, const Matrix& matrix, Share rows) {
  Message message;
  append_rows(matrix, rows, message);
  group.send(member, std::move(message));
}

void receive_rows(const Group& group, int member, const Matrix& matrix, Share rows) {
  Message message = group.receive(member);
  copy_rows(rows_in(message, matrix), matrix, rows);
}

void share_columns(const Group& group, const Matrix& matrix, int rows) {
  if (rows == 0) return;
  const Matrix own = columns_for(group, group.index(), matrix);
  for_each_other(group, [&](int member) { send_rows(group, member, own, {0, rows}); });
  for_each_other(group, [&](int member) {
    receive_rows(group, member, columns_for(group, member, matrix), {0, rows});
  });
}

void share_rows(const Group& group, const Matrix& matrix, int rows) {
  for_each_other(group,
                 [&](int member) { send_rows(group, member, matrix, share_of(rows, group)); });
  for_each_other(group, [&](int member) {
    receive_rows(group, member, matrix, share_of(rows, group.size(), member));
  });
}

// Each member sums its own columns.
void add_partials(const Group& group, const Kernels& kernels, const Matrix& partial,
                  const Matrix& sum, int rows) {
  if (rows == 0) return;
  for (int member = 0; member < group.size(); ++member) {
    send_rows(group, member, columns_for(group, member, partial), {0, rows});
  }
  const Matrix own = columns_for(group, group.index(), sum);
  for (int member = 0; member < group.size(); ++member) {
    Message message = group.receive(member);
    const Matrix part = rows_in(message, own);
    for (int row = 0; row < part.rows; ++row) {
      kernels.add_scaled(row_floats(part, row), 1, own.cols, row_floats(own, row));
    }
  }
  share_columns(group, sum, rows);
}

}  // namespace warploom::cpu
