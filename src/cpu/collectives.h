// Moving matrices between ranks.
#pragma once

#include "backend/backend.h"
#include "comm/message.h"
#include "cpu/kernels.h"

namespace warploom::cpu {

// Appends the rows' values, without the gaps between them.
void append_rows(const Matrix& matrix, Share rows, Message& message);
// The rows of such a message, whose sender's matrix was like `like`.
Matrix rows_in(Message& message, const Matrix& like);
void copy_rows(const Matrix& from, const Matrix& to, Share to_rows);

void send_rows(const Group& group, int member, const Matrix& matrix, Share rows);
void receive_rows(const Group& group, int member, const Matrix& matrix, Share rows);

// Each member has written its `columns_of`, or its `share_of` the rows. Afterwards it has all.
void share_columns(const Group& group, const Matrix& matrix, int rows);
void share_rows(const Group& group, const Matrix& matrix, int rows);

// Adds every member's `partial` to `sum`, in their order. Both are of floats.
void add_partials(const Group& group, const Kernels& kernels, const Matrix& partial,
                  const Matrix& sum, int rows);

}  // namespace warploom::cpu
