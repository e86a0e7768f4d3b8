#include "comm/mesh.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "comm/mpi_link.h"

namespace warploom {
namespace {

// Ranks that meet in a collective are rarely further apart, and waking takes about as long.
constexpr auto kSpinTime = std::chrono::microseconds(100);

class Mailbox {
 public:
  void deliver(const Address& address, Message message) {
    change([&] { letters_.push_back({address, std::move(message)}); });
  }

  void fail(const std::string& reason) {
    change([&] { failure_ = reason; });
  }

  Message take(Address& address, bool from_any) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (std::unique_lock lock(mutex_);;) {
      if (failure_) throw Error("{}", *failure_);
      const auto found = std::ranges::find_if(letters_, [&](const Letter& letter) {
        return letter.address.channel == address.channel &&
               (from_any || letter.address.from == address.from);
      });
      if (found != letters_.end()) {
        address = found->address;
        Message message = std::move(found->message);
        letters_.erase(found);
        return message;
      }
      const auto has_changed = [this, seen = changes_.load()] { return changes_ != seen; };
      lock.unlock();
      while (!has_changed() && std::chrono::steady_clock::now() < deadline) {
        std::this_thread::yield();
      }
      lock.lock();
      changed_.wait(lock, has_changed);
    }
  }

 private:
  struct Letter {
    Address address;
    Message message;
  };

  void change(const auto& edit) {
    {
      const std::scoped_lock lock(mutex_);
      edit();
      ++changes_;
    }
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<uint64_t> changes_ = 0;
  std::deque<Letter> letters_;
  std::optional<std::string> failure_;
};

}  // namespace

struct Mesh::State {
  State(int ranks, const Launch& launch)
      : local_ranks(ranks / launch.processes), process(launch.process), mailboxes(local_ranks) {}

  Mailbox& mailbox_of(int rank) { return mailboxes.at(rank - process * local_ranks); }

  // Returns whether it is the first failure.
  bool fail_here(const std::string& reason) {
    if (has_failed.exchange(true)) return false;
    for (Mailbox& mailbox : mailboxes) mailbox.fail(reason);
    return true;
  }

  int local_ranks;
  int process;
  std::vector<Mailbox> mailboxes;
  std::atomic<bool> has_failed = false;
  std::optional<MpiLink> link;  // Last, as it delivers to the mailboxes.
};

Mesh::Mesh(int ranks, const Launch& launch) : state_(std::make_unique<State>(ranks, launch)) {
  if (launch.processes == 1) return;
  State* state = state_.get();
  state->link.emplace(
      launch,
      [state](const Address& address, Message message) {
        state->mailbox_of(address.to).deliver(address, std::move(message));
      },
      [state](const std::string& reason) { state->fail_here(reason); });
}

Mesh::~Mesh() = default;

int Mesh::first_local_rank() const { return state_->process * state_->local_ranks; }

int Mesh::local_ranks() const { return state_->local_ranks; }

void Mesh::send(const Address& address, Message message) {
  const int process = address.to / state_->local_ranks;
  if (process != state_->process) return state_->link->send(process, address, std::move(message));
  state_->mailbox_of(address.to).deliver(address, std::move(message));
}

Message Mesh::receive(const Address& address) {
  Address exact = address;
  return state_->mailbox_of(address.to).take(exact, false);
}

Message Mesh::receive_any(Address& address) {
  return state_->mailbox_of(address.to).take(address, true);
}

void Mesh::fail(const std::string& reason) {
  if (state_->fail_here(reason) && state_->link) state_->link->fail(reason);
}

}  // namespace warploom
