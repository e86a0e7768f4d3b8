// UCX, opened at run time.
#pragma once

#include <ucp/api/ucp.h>

#include "base/error.h"
#include "base/shared_library.h"

namespace warploom {

#define WARPLOOM_UCX_CALLS(X)       \
  X(ucp_am_data_release)            \
  X(ucp_am_recv_data_nbx)           \
  X(ucp_am_send_nbx)                \
  X(ucp_cleanup)                    \
  X(ucp_config_modify)              \
  X(ucp_config_read)                \
  X(ucp_config_release)             \
  X(ucp_ep_close_nbx)               \
  X(ucp_ep_create)                  \
  X(ucp_init_version)               \
  X(ucp_listener_create)            \
  X(ucp_listener_destroy)           \
  X(ucp_listener_query)             \
  X(ucp_request_check_status)       \
  X(ucp_request_free)               \
  X(ucp_worker_arm)                 \
  X(ucp_worker_create)              \
  X(ucp_worker_destroy)             \
  X(ucp_worker_get_efd)             \
  X(ucp_worker_progress)            \
  X(ucp_worker_set_am_recv_handler) \
  X(ucp_worker_signal)              \
  X(ucs_status_string)

// Throws InputError where there is none.
struct Ucx {
  static constexpr SharedLibrary kLibrary{"libucp.so.0", "--role needs UCX, and there is none here",
                                          "install libucx0"};

  // NOLINTBEGIN(bugprone-macro-parentheses)
#define WARPLOOM_FIND_UCX(call) decltype(&::call) call = kLibrary.find<decltype(::call)>(#call);
  // NOLINTEND(bugprone-macro-parentheses)
  WARPLOOM_UCX_CALLS(WARPLOOM_FIND_UCX)
#undef WARPLOOM_FIND_UCX

  void check(ucs_status_t status) const {
    if (status != UCS_OK) throw Error("UCX failed: {}", ucs_status_string(status));
  }
};

}  // namespace warploom
