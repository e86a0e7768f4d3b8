#include "capi/boundary.h"

#include <new>

namespace warploom::capi {
namespace {

constexpr size_t kMaxStructBytes = 4096;

// Reporting this one must not allocate, and its message fits inside a string.
warploom_error* out_of_memory() noexcept {
  static warploom_error error{WARPLOOM_ERROR_OUT_OF_MEMORY, "out of memory"};
  return &error;
}

warploom_error describe_current() {
  try {
    throw;
  } catch (const FieldError& error) {
    return {WARPLOOM_ERROR_INVALID_ARGUMENT, error.what(), error.field()};
  } catch (const InputError& error) {
    return {WARPLOOM_ERROR_INVALID_ARGUMENT, error.what()};
  } catch (const UnavailableError& error) {
    return {WARPLOOM_ERROR_UNAVAILABLE, error.what()};
  } catch (const UnknownRequest& error) {
    return {WARPLOOM_ERROR_UNKNOWN_REQUEST, error.what()};
  } catch (const ShutDown& error) {
    return {WARPLOOM_ERROR_SHUT_DOWN, error.what()};
  } catch (const std::bad_alloc&) {
    return *out_of_memory();
  } catch (const std::exception& error) {
    return {WARPLOOM_ERROR_INTERNAL, error.what()};
  } catch (...) {
    return {WARPLOOM_ERROR_INTERNAL, "a callback threw an exception"};
  }
}

}  // namespace

warploom_error* current_error() noexcept {
  try {
    return new warploom_error(describe_current());
  } catch (const std::bad_alloc&) {
    return out_of_memory();
  }
}

void check_struct_size(size_t size, const char* name) {
  if (size > 0 && size <= kMaxStructBytes && size % sizeof(size_t) == 0) return;
  throw FieldError("struct_size", "the struct_size of {} is {}; set it to the struct's sizeof",
                   name, size);
}

void read_fields(const void* given, std::span<std::byte> known, const char* name) {
  size_t size = 0;
  std::memcpy(&size, given, sizeof size);
  check_struct_size(size, name);
  const std::span bytes(static_cast<const std::byte*>(given), size);
  const size_t shared = std::min(size, known.size());
  if (std::ranges::any_of(bytes.subspan(shared), [](std::byte b) { return b != std::byte{}; })) {
    throw FieldError("struct_size",
                     "{} sets a field that Warploom {} lacks; leave it zero or update the library",
                     name, warploom_version());
  }
  std::memcpy(known.data(), given, shared);
}

}  // namespace warploom::capi

const char* warploom_version() { return WARPLOOM_VERSION; }

int32_t warploom_error_code(const warploom_error* error) {
  return error != nullptr ? error->code : WARPLOOM_OK;
}

const char* warploom_error_message(const warploom_error* error) {
  return error != nullptr ? error->message.c_str() : "";
}

const char* warploom_error_field(const warploom_error* error) {
  return error != nullptr ? error->field.c_str() : "";
}

void warploom_error_free(warploom_error* error) {
  if (error != warploom::capi::out_of_memory()) delete error;
}
