#pragma once

#include "base/error.h"
#include "base/os.h"

namespace warploom {

// One that is opened on demand, so that the program runs where it is missing.
struct SharedLibrary {
  const char* file;
  const char* lack;  // The error's two halves.
  const char* remedy;

  // Throws InputError.
  template <typename T>
  T* find(const char* symbol) const {
    if (void* found = find_library_symbol(file, symbol)) return reinterpret_cast<T*>(found);
    throw InputError("{} ({} with {}); {}", lack, file, symbol, remedy);
  }
};

}  // namespace warploom
