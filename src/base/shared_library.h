#pragma once

#include "base/error.h"
#include "base/os.h"

namespace warploom {

// One that is opened on demand, so that the program runs where it is missing.
struct SharedLibrary {
  const char* file;
  const char* lack;  // The error's two halves.
  const char* remedy;
  const char* windows_file = nullptr;  // Null if it exists only on Linux.

  // Throws InputError.
  template <typename T>
  T* find(const char* symbol) const {
    const char* name = kWindows ? windows_file : file;
    if (name == nullptr) throw InputError("{}; it exists only on Linux", lack);
    if (void* found = find_library_symbol(name, symbol)) return reinterpret_cast<T*>(found);
    throw InputError("{} ({} with {}); {}", lack, name, symbol, remedy);
  }
};

}  // namespace warploom
