// Messages between the processes that Open MPI's mpirun started. Its library is opened on demand,
// so the program neither builds nor starts any differently without it.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "comm/mesh.h"

namespace warploom {

// One thread makes every MPI call, so that messages move while the ranks compute. Each process also
// watches the one before it, which fails the job if it falls silent. A process has one link, once.
class MpiLink {
 public:
  // Both are called on that thread.
  using Deliver = std::function<void(const Address&, Message)>;
  using Fail = std::function<void(const std::string& reason)>;

  MpiLink(const Launch& launch, Deliver deliver, Fail fail);
  ~MpiLink();
  MpiLink(const MpiLink&) = delete;
  MpiLink& operator=(const MpiLink&) = delete;

  void send(int process, const Address& address, Message message);
  void fail(const std::string& reason);  // As in Mesh.

 private:
  class Courier;
  std::unique_ptr<Courier> courier_;
};

}  // namespace warploom
