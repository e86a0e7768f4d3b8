#include "comm/mpi_link.h"

#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <future>
#include <limits>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "base/log.h"
#include "base/os.h"
#include "base/shared_library.h"

namespace warploom {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using Clock = std::chrono::steady_clock;

constexpr auto kBeatInterval = 500ms;
constexpr auto kLongestSilence = 6s;
constexpr auto kTimeToReport = 1s;  // From a failure to the exit, in which clients hear of it.
// MPI can only be polled. The pause between polls grows with the time since the last message.
constexpr auto kSpinTime = 2ms;
constexpr auto kLongestPause = 2ms;

// The ABI of Open MPI 3 to 5, in which a handle is a pointer.
struct OpenMpi {
  using Handle = void*;
  struct Status {
    int source;
    int tag;
    int error;
    int cancelled;
    size_t bytes;
  };
  static constexpr int kAny = -1;
  static constexpr int kThreadFunneled = 1;

  static constexpr SharedLibrary kLibrary{"libmpi.so.40", "there is no Open MPI here",
                                          "add it to LD_LIBRARY_PATH"};

  using Transfer = int(void* data, int count, Handle type, int peer, int tag, Handle world,
                       Handle* request);
  using Probe = int(int source, int tag, Handle world, int* found, Status* status);
  using Test = int(Handle* request, int* done, Status* status);
  using Start = int(int* argc, char*** argv, int required, int* provided);
  using End = int();

  // They abort the job on an error.
  Start* init_thread = kLibrary.find<Start>("MPI_Init_thread");
  End* finalize = kLibrary.find<End>("MPI_Finalize");
  Transfer* isend = kLibrary.find<Transfer>("MPI_Isend");
  Transfer* irecv = kLibrary.find<Transfer>("MPI_Irecv");
  Probe* iprobe = kLibrary.find<Probe>("MPI_Iprobe");
  Test* test = kLibrary.find<Test>("MPI_Test");
  Handle world = kLibrary.find<void>("ompi_mpi_comm_world");
  Handle byte = kLibrary.find<void>("ompi_mpi_byte");
};

// A tag is an address, or one of these.
constexpr int kBeatTag = kChannels * kMaxRanks * kMaxRanks;
constexpr int kFarewellTag = kBeatTag + 1;
constexpr int kFailureTag = kBeatTag + 2;

int tag_of(const Address& address) {
  return (static_cast<int>(address.channel) * kMaxRanks + address.from) * kMaxRanks + address.to;
}

Address address_of(int tag) {
  return {tag / kMaxRanks % kMaxRanks, tag % kMaxRanks,
          static_cast<Channel>(tag / kMaxRanks / kMaxRanks)};
}

int read_count(const char* variable, int fallback) {
  const char* value = std::getenv(variable);
  return value != nullptr ? static_cast<int>(std::strtol(value, nullptr, 10)) : fallback;
}

}  // namespace

class MpiLink::Courier {
 public:
  Courier(const Launch& launch, Deliver deliver, Fail fail)
      : launch_(launch), deliver_(std::move(deliver)), fail_(std::move(fail)) {
    std::promise<void> joined;
    const std::future<void> has_joined = joined.get_future();
    thread_ = std::jthread([this, joined = std::move(joined)](const std::stop_token& stop) mutable {
      int provided = 0;
      mpi_.init_thread(nullptr, nullptr, OpenMpi::kThreadFunneled, &provided);
      joined.set_value();
      run(stop);
    });
    has_joined.wait();
  }

  void post(int process, int tag, Message message) {
    if (message.size() > std::numeric_limits<int>::max()) {
      throw Error("a message of {} bytes is too long for MPI; lower --max-num-batched-tokens",
                  message.size());
    }
    {
      const std::scoped_lock lock(mutex_);
      outbox_.push_back({process, tag, std::move(message)});
    }
    posted_.notify_one();
  }

  // To this process too.
  void announce(const std::string& failure) {
    for (int process = 0; process < launch_.processes; ++process) {
      post(process, kFailureTag, pack_message(failure));
    }
  }

 private:
  struct Parcel {
    int process;
    int tag;
    Message message;
    OpenMpi::Handle request = nullptr;
  };

  int neighbour(int offset) const {
    return (launch_.process + launch_.processes + offset) % launch_.processes;
  }

  void run(const std::stop_token& stop) {
    Clock::time_point busy = heard_ = Clock::now();
    for (bool leaving = false; !leaving || !has_left();) {
      if (!leaving && stop.stop_requested()) {
        leaving = true;
        post(neighbour(1), kFarewellTag, {});
      }
      const Clock::time_point now = Clock::now();
      if (!leaving && now >= next_beat_) {
        post(neighbour(1), kBeatTag, {});
        next_beat_ = now + kBeatInterval;
      }
      const bool sent = move_outgoing();
      if (move_incoming() || sent) busy = now;
      watch(now);
      pause(now - busy);
    }
    mpi_.finalize();
  }

  bool has_left() {
    const std::scoped_lock lock(mutex_);
    return outbox_.empty() && sending_.empty() && !watches_ && !exit_at_;
  }

  // Both return whether the ranks' own messages are moving.

  bool move_outgoing() {
    std::deque<Parcel> parcels;
    {
      const std::scoped_lock lock(mutex_);
      parcels.swap(outbox_);
    }
    for (Parcel& parcel : parcels) start(mpi_.isend, sending_.emplace_back(std::move(parcel)));
    const bool moves =
        std::ranges::any_of(sending_, [](const Parcel& parcel) { return parcel.tag < kBeatTag; });
    while (!sending_.empty() && is_done(sending_.front())) sending_.pop_front();
    return moves;
  }

  bool move_incoming() {
    while (true) {
      int found = 0;
      OpenMpi::Status status{};
      mpi_.iprobe(OpenMpi::kAny, OpenMpi::kAny, mpi_.world, &found, &status);
      if (found == 0) break;
      if (status.source == neighbour(-1)) heard_ = Clock::now();
      receiving_.push_back({status.source, status.tag, Message(status.bytes)});
      start(mpi_.irecv, receiving_.back());
    }
    bool moves = false;
    for (; !receiving_.empty() && is_done(receiving_.front()); receiving_.pop_front()) {
      auto& [process, tag, message, request] = receiving_.front();
      if (tag == kFarewellTag) watches_ = false;
      if (tag == kFailureTag) end(MessageReader(message).next<std::string>());
      if (tag >= kBeatTag) continue;
      deliver_(address_of(tag), std::move(message));
      moves = true;
    }
    return moves || !receiving_.empty();
  }

  void start(OpenMpi::Transfer* transfer, Parcel& parcel) const {
    transfer(parcel.message.data(), static_cast<int>(parcel.message.size()), mpi_.byte,
             parcel.process, parcel.tag, mpi_.world, &parcel.request);
  }

  bool is_done(Parcel& parcel) const {
    int done = 0;
    mpi_.test(&parcel.request, &done, nullptr);
    return done != 0;
  }

  void watch(Clock::time_point now) {
    if (exit_at_ && now >= *exit_at_) std::_Exit(1);
    if (exit_at_ || !watches_ || now - heard_ < kLongestSilence) return;
    const std::string reason =
        fmt::format("process {} has been silent for {} s", neighbour(-1), kLongestSilence.count());
    announce(reason);
    end(reason);
  }

  void end(const std::string& reason) {
    if (exit_at_) return;
    exit_at_ = Clock::now() + kTimeToReport;
    log(LogLevel::kError, "process {} exits: {}", launch_.process, reason);
    fail_(reason);
  }

  void pause(Clock::duration idle) {
    if (idle < kSpinTime) return std::this_thread::yield();
    std::unique_lock lock(mutex_);
    posted_.wait_for(lock, std::min<Clock::duration>(idle / 32, kLongestPause),
                     [&] { return !outbox_.empty(); });
  }

  const OpenMpi mpi_;
  Launch launch_;
  Deliver deliver_;
  Fail fail_;

  // The thread's own.
  std::deque<Parcel> sending_;
  std::deque<Parcel> receiving_;
  Clock::time_point next_beat_;
  Clock::time_point heard_;
  bool watches_ = true;
  std::optional<Clock::time_point> exit_at_;

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<Parcel> outbox_;
  std::jthread thread_;  // Last, so that it ends first.
};

Launch mpi_launch() {
  return {read_count("OMPI_COMM_WORLD_RANK", 0), std::max(read_count("OMPI_COMM_WORLD_SIZE", 1), 1),
          std::max(read_count("OMPI_COMM_WORLD_LOCAL_SIZE", 1), 1),
          read_count("OMPI_COMM_WORLD_LOCAL_RANK", 0)};
}

MpiLink::MpiLink(const Launch& launch, Deliver deliver, Fail fail)
    : courier_(std::make_unique<Courier>(launch, std::move(deliver), std::move(fail))) {}

MpiLink::~MpiLink() = default;

void MpiLink::send(int process, const Address& address, Message message) {
  courier_->post(process, tag_of(address), std::move(message));
}

void MpiLink::fail(const std::string& reason) { courier_->announce(reason); }

}  // namespace warploom
