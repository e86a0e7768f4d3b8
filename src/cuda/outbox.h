#pragma once

#include "backend/backend.h"
#include "cuda/kernels/couriers.h"
#include "cuda/stream.h"

namespace warploom::cuda {

// A rank's memory for posted rows, as in kernels/experts.h: its own tokens, and the manifest of
// those that come to it.
class Outbox {
 public:
  struct Size {
    int members;
    int tokens;  // Of one member.
    int width;
    int top_k;
    int routed_rows;
  };

  static size_t bytes(const Size& size);
  Outbox(Stream& stream, const Size& size);

  Matrix in_form_of(const Matrix& routed) const;
  const Manifest& manifest() const { return manifest_; }

 private:
  DeviceMemory memory_;
  Matrix tokens_;
  Manifest manifest_{};
};

}  // namespace warploom::cuda
