#pragma once

#include <cstdint>
#include <limits>
#include <vector>

namespace warploom {

inline constexpr int kUnlimitedIdle = std::numeric_limits<int>::max();

// Counts the references to pieces of the cache, which have the ids from 0 on. An id is in use (it
// has references), idle (it has none, but its content may be wanted again) or free.
class IdPool {
 public:
  using Id = int32_t;
  struct Taken {
    Id id;
    bool was_idle;  // Then its content is lost.
  };

  // On a CPU a piece is resident from its first use on. The pool touches no more ids than were ever
  // in use at once, plus `idle_budget`.
  IdPool(int size, int idle_budget);

  int size() const { return static_cast<int>(entries_.size()) - 1; }
  int in_use() const { return in_use_; }
  int available() const { return size() - in_use_; }
  int references(Id id) const { return entries_[id].references; }

  // Takes the last id freed; or else an untouched one, while the idle ones are within their budget;
  // or else the longest idle one. Needs available() > 0.
  Taken allocate();
  void retain(Id id);  // It is in use or idle.
  // With its last reference, it goes idle if it is `kept`, and else free.
  void release(Id id, bool kept);
  void free_idle(Id id);

 private:
  struct Entry {
    int references = 0;
    Id older = 0;  // Idle ids form a ring through the extra last entry.
    Id newer = 0;
  };

  Id ring() const { return size(); }
  void link_idle(Id id);
  void unlink_idle(Id id);

  std::vector<Entry> entries_;
  std::vector<Id> free_;  // A stack, of touched ids only.
  int idle_budget_;
  int touched_ = 0;  // The ids from this one on have never been used.
  int in_use_ = 0;
};

}  // namespace warploom
