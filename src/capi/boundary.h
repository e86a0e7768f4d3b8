// How errors, structs and arrays cross between C and C++.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <string>
#include <utility>

#include "base/error.h"
#include "warploom/warploom.h"

struct warploom_error {  // NOLINT(readability-identifier-naming)
  int32_t code = WARPLOOM_OK;
  std::string message;
  std::string field;
};

namespace warploom::capi {

class UnknownRequest : public Error {
 public:
  using Error::Error;
};

class ShutDown : public Error {
 public:
  ShutDown() : Error("the engine has been shut down") {}
};

// The exception that is being handled, for warploom_error_free.
warploom_error* current_error() noexcept;

template <typename Call>
warploom_error* guard(const Call& call) noexcept {
  try {
    call();
    return nullptr;
  } catch (...) {
    return current_error();
  }
}

template <typename T>
T* non_null(T* pointer, const char* name) {
  if (pointer == nullptr) throw FieldError(name, "{} is NULL", name);
  return pointer;
}

template <typename T>
std::span<const T> array_of(const T* items, size_t count, const char* name) {
  return {count > 0 ? non_null(items, name) : items, count};
}

// Refuses what cannot be the size of any version of a struct.
void check_struct_size(size_t size, const char* name);
// Overwrites the start of `known` with the fields that the caller's struct has.
void read_fields(const void* given, std::span<std::byte> known, const char* name);

template <typename Struct>
Struct read_struct(const Struct* given, Struct defaults, const char* name) {
  read_fields(non_null(given, name), std::as_writable_bytes(std::span(&defaults, 1)), name);
  return defaults;
}

// Fields that only the caller knows become zero.
template <typename Struct>
void write_struct(Struct value, Struct* out, size_t size, const char* name) {
  check_struct_size(size, name);
  value.struct_size = size;
  std::memset(non_null(out, name), 0, size);
  std::memcpy(out, &value, std::min(size, sizeof value));
}

}  // namespace warploom::capi
