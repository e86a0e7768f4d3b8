// Several ranks' back ends, each on a thread.
#pragma once

#include <functional>
#include <memory>

#include "backend/rig.h"

namespace warploom {

class RanksTest : public BackendTest {
 protected:
  static constexpr int kVocabulary = 17'003;

  struct Member {
    int index;
    std::unique_ptr<Backend> backend;

    // One time in fifty it comes late.
    void run(int round, int rows, int peer_rows = 0) const;
  };

  static int setting(const char* variable, int fallback);

  // Runs `body` for each rank. Their back ends outlive all the threads. Unless each can have a GPU,
  // they share the first. Under mpirun a process can run only one case.
  static void on_ranks(const Parallelism& layout, int most_rows, ExpertsShape experts,
                       int overlap_rows, const std::function<void(const Member&)>& body);
};

}  // namespace warploom
