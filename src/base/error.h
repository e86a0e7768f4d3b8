#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace warploom {

// A failure of the machine or a broken invariant. Inside a step, it stops the engine.
class Error : public std::runtime_error {
 public:
  template <typename... Args>
  explicit Error(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

// Something the user gave us is wrong. The message names the file, flag or field, its value and
// the remedy. It fails one command or one request, and nothing else.
class InputError : public Error {
 public:
  using Error::Error;
};

// The same call may succeed later: the engine sleeps, or memory is short.
class UnavailableError : public Error {
 public:
  using Error::Error;
};

// An InputError about one field of a request, which protocols report separately.
class FieldError : public InputError {
 public:
  template <typename... Args>
  FieldError(std::string field, fmt::format_string<Args...> format, Args&&... args)
      : InputError(format, std::forward<Args>(args)...), field_(std::move(field)) {}

  const std::string& field() const { return field_; }

 private:
  std::string field_;
};

}  // namespace warploom
