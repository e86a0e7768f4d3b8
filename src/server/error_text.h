#pragma once

#include <string>

#include "base/error.h"

namespace warploom {

// For protocols whose errors have no place for the field: the message, made to name it.
inline std::string message_with_field(const FieldError& error) {
  const std::string message = error.what();
  return message.find(error.field()) != std::string::npos ? message
                                                          : error.field() + ": " + message;
}

}  // namespace warploom
