#include "comm/group.h"

#include <algorithm>
#include <utility>

#include "comm/mesh.h"

namespace warploom {

Group::Group(Mesh& mesh, std::vector<int> ranks, int own_rank)
    : mesh_(&mesh),
      ranks_(std::move(ranks)),
      index_(static_cast<int>(std::ranges::find(ranks_, own_rank) - ranks_.begin())) {}

bool Group::is_local() const {
  if (mesh_ == nullptr) return true;
  const int first = mesh_->first_local_rank();
  return ranks_.front() >= first && ranks_.back() < first + mesh_->local_ranks();
}

std::vector<int> Group::local_ranks() const {
  std::vector<int> places = ranks_;
  for (int& place : places) place -= mesh_ != nullptr ? mesh_->first_local_rank() : 0;
  return places;
}

Group Group::part(int first, int count, int step) const {
  std::vector<int> ranks(count);
  for (int i = 0; i < count; ++i) ranks[i] = ranks_[first + i * step];
  return {*mesh_, std::move(ranks), ranks_[index_]};
}

void Group::send(int member, Message message) const {
  mesh_->send({ranks_[index_], ranks_[member], Channel::kData}, std::move(message));
}

Message Group::receive(int member) const {
  return mesh_->receive({ranks_[member], ranks_[index_], Channel::kData});
}

}  // namespace warploom
