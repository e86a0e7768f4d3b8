// The C API's errors, as the exceptions that nanobind turns into Python's.
#pragma once

#include <warploom/warploom.h>

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

template <auto kFree>
struct Free {
  void operator()(auto* pointer) const { kFree(pointer); }
};
template <class T, auto kFree>
using Owned = std::unique_ptr<T, Free<kFree>>;

[[noreturn]] inline void throw_error(const warploom_error* error) {
  const char* message = warploom_error_message(error);
  if (warploom_error_code(error) == WARPLOOM_ERROR_INVALID_ARGUMENT) {
    throw std::invalid_argument(message);
  }
  throw std::runtime_error(message);
}

inline void check(warploom_error* result) {
  if (const Owned<warploom_error, warploom_error_free> error{result}) throw_error(error.get());
}

inline const char* c_string(const std::string& text, const char* field) {
  if (text.find('\0') != std::string::npos) {
    throw std::invalid_argument(std::string(field) + " cannot hold a NUL character");
  }
  return text.c_str();
}

inline const char* c_string(const std::optional<std::string>& text, const char* field) {
  return text ? c_string(*text, field) : nullptr;
}
