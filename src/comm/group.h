#pragma once

#include <cstddef>
#include <vector>

namespace warploom {

class Mesh;

// Some ranks that work together, as one of them sees them. Members count from 0, in rank order.
// Two ranks receive each other's data in the order sent, whichever of their groups it went through.
class Group {
 public:
  Group() = default;  // Of one rank.
  Group(Mesh& mesh, std::vector<int> ranks, int own_rank);

  int size() const { return static_cast<int>(ranks_.size()); }
  int index() const { return index_; }

  bool is_local() const;                 // All its members are in this process.
  std::vector<int> local_ranks() const;  // Of a local group: its members' places in the process.
  Group part(int first, int count, int step = 1) const;  // Of members that include this one.

  // As in Mesh.
  void send(int member, std::vector<std::byte> message) const;
  std::vector<std::byte> receive(int member) const;

 private:
  Mesh* mesh_ = nullptr;
  std::vector<int> ranks_{0};
  int index_ = 0;
};

}  // namespace warploom
