// From values to codes, without calibration.
#pragma once

#include <optional>

#include "backend/sources.h"

namespace warploom {

// The next scale up that BF16 and FP16 both hold exactly, within FP16's range. A NaN stays one.
float portable_scale(float scale);

// For `cols` inputs of a matrix that has `whole_cols`. None if it is to stay as it is.
std::optional<Int4Form> int4_form_for(int cols, int whole_cols);

enum class Int4Zeros { kFitted, kMiddle };

// `source` in a form that does not reorder. Each group takes the best of a few portable scales,
// some of which clip it. A group with a value that is not finite gets a NaN.
MatrixSource rounded_to_int4(const MatrixSource& source, const Int4Form& form,
                             Int4Zeros zeros = Int4Zeros::kFitted);

}  // namespace warploom
