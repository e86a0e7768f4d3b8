#pragma once

namespace warploom::cuda {

struct DeltaCase {
  int sequences;
  int rows;  // Of each.
  bool prompt;
};

struct DeltaTime {
  double seconds;
  double gigabytes_s;  // Of states, read and written.
};

// For one recurrent layer of Qwen3.5-9B.
DeltaTime time_delta_rule(const DeltaCase& test);

}  // namespace warploom::cuda
