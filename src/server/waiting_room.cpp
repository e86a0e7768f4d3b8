#include "server/waiting_room.h"

#include <algorithm>
#include <limits>

#include "server/service.h"

namespace warploom {
namespace {

int64_t places(const Service& service) {
  constexpr int kNoLimit = std::numeric_limits<int>::max();
  const ServiceOptions& options = service.options();
  const auto model = service.find_model();
  const int64_t running = model ? model->text.info().max_num_seqs : 0;
  return std::min<int64_t>(running + options.max_queued_requests.value_or(kNoLimit),
                           options.max_concurrent_requests.value_or(kNoLimit));
}

}  // namespace

// An empty room takes any request, as --payload-limit may be above kMaxWaitingBytes.
void WaitingRoom::enter(size_t body_bytes) {
  const int64_t most = places(service_);
  const std::scoped_lock lock(mutex_);
  if (requests_ > 0 && (requests_ >= most || bytes_ + body_bytes > kMaxWaitingBytes)) {
    throw HttpError(
        429, "", "the server is overloaded, with {} requests that wait to be read; try again soon",
        requests_);
  }
  ++requests_;
  bytes_ += body_bytes;
}

void WaitingRoom::leave(size_t body_bytes) {
  const std::scoped_lock lock(mutex_);
  --requests_;
  bytes_ -= body_bytes;
}

}  // namespace warploom
