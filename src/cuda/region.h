// Device memory that can be given back for a while without losing its addresses.
#pragma once

#include <array>
#include <map>
#include <span>

#include "cuda/driver.h"

namespace warploom::cuda {

// Owns what it allocates. One thread at a time may use it, with any context current.
class Region {
 public:
  // Other GPUs and processes can only reach a region that cannot pause.
  explicit Region(int gpu = 0, bool can_pause = false) : gpu_(gpu), can_pause_(can_pause) {}
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  std::byte* allocate(size_t bytes);  // Throws InputError when the GPU is full.
  void free(std::byte* memory);

  // Waits for the GPU. Contents are kept in pinned memory, which stays for the next time, as
  // pinning takes many times as long as the copy.
  void pause(bool keeps_contents);
  // What was not kept is zero. Throws UnavailableError, and changes nothing, if memory is short.
  void resume() { resume(std::array{this}); }
  static void resume(std::span<Region* const> regions);  // One or more, of one GPU.

 private:
  struct Block {
    size_t bytes = 0;
    DeviceMemory fixed;  // If it cannot pause.
    bool is_mapped = false;
    PinnedMemory parked;
  };

  // False if the GPU is full, and the block must then be unmapped.
  bool map(std::byte* memory, Block& block) const;
  static void unmap(std::byte* memory, Block& block);

  int gpu_;
  bool can_pause_;
  std::map<std::byte*, Block> blocks_;
};

}  // namespace warploom::cuda
