#pragma once

#include <vector>

#include "comm/group.h"
#include "comm/message.h"

namespace warploom {

// Every member's value, in their order. All members call it.
template <typename T>
std::vector<T> gather_from(const Group& group, const T& own) {
  if (group.size() == 1) return {own};
  for (int member = 0; member < group.size(); ++member) group.send(member, pack_message(own));
  std::vector<T> all(group.size());
  for (int member = 0; member < group.size(); ++member) {
    MessageReader(group.receive(member)).read(all[member]);
  }
  return all;
}

}  // namespace warploom
