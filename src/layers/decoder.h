#pragma once

#include <memory>

#include "backend/backend.h"
#include "layers/conversion.h"

namespace warploom {

class Checkpoint;
struct ModelSpec;
struct Placements;

// The one decoder: any ModelSpec, as calls to any back end.
class Decoder {
 public:
  // Packs the weights and allocates the activations. Keeps only `backend`, which must outlive it.
  // So must the `target` of a draft head, which from then on leaves it features in each step.
  Decoder(const ModelSpec& spec, const Checkpoint& checkpoint, Backend& backend,
          Conversion conversion, Decoder* target = nullptr);
  ~Decoder();
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  // From embedding to sampling, or one stage of that. Pass it to Backend::start.
  void forward() const;

  const Placements& placements() const { return *placements_; }

 private:
  struct Packed;
  std::unique_ptr<Placements> placements_;
  std::unique_ptr<Packed> packed_;
};

}  // namespace warploom
