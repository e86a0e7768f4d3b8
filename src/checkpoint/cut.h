// A rank's part of a weight.
#pragma once

#include "backend/backend.h"

namespace warploom {

// Each keeps the stored codes where their scales still fit, and gives only values otherwise.
MatrixSource cut_rows(const MatrixSource& whole, Share rows);
// It reads whole rows, and drops the rest of them.
MatrixSource cut_columns(const MatrixSource& whole, Share cols);

}  // namespace warploom
