#include "transfer/transfer.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <thread>
#include <utility>

#include "base/digest.h"
#include "base/log.h"
#include "transfer/side.h"

namespace warploom {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

constexpr auto kPollTime = 200us;   // A fraction of a layer's time in a long prefill.
constexpr auto kClockTime = 100ms;  // For deadlines.

// Borrowers share it, and may outlive the transfer.
struct LoanBox {
  using Letter = std::pair<std::shared_ptr<const Errand>, Loan>;

  void put(Letter letter) {
    const std::scoped_lock lock(mutex);
    if (network == nullptr) return;
    letters.push_back(std::move(letter));
    network->wake();
  }

  std::vector<Letter> take() {
    const std::scoped_lock lock(mutex);
    return std::exchange(letters, {});
  }

  std::mutex mutex;
  Network* network = nullptr;
  std::vector<Letter> letters;
};

std::string name_at(const HostAndPort& place) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const std::string whole = fmt::format("{} {}", host.data(), place.text());
  return fmt::format("{:016x}", digest_of(std::as_bytes(std::span(whole))));
}

}  // namespace

struct Transfer::State {
  State(Handover way, const TransferOptions& options, Caches& caches)
      : handover(way),
        place(options.place),
        timeout(std::chrono::duration_cast<Network::Duration>(
            std::chrono::duration<double>(options.timeout_seconds))),
        staging_bytes(Network::kBuffers *
                      std::max({kPieceBytes, caches.pages.page_bytes(),
                                caches.states ? caches.states->page_bytes() : 0})),
        staging(caches.pages.allocate_staging(staging_bytes)),
        network({staging.get(), staging_bytes}, timeout) {}

  void run(const std::stop_token& stop) {
    const std::stop_callback wake(stop, [this] { network.wake(); });
    while (!stop.stop_requested()) {
      try {
        const bool moved = network.progress(*side);
        for (auto& [errand, loan] : box->take()) side->on_loan(errand, std::move(loan));
        const bool polls = side->work();
        if (!moved) network.sleep(polls ? kPollTime : kClockTime);
      } catch (const std::exception& error) {
        log(LogLevel::kError, "pages cannot be handed over: {}", error.what());
        std::this_thread::sleep_for(1s);
      }
    }
  }

  Handover handover;
  HostAndPort place;
  std::string name;
  Network::Duration timeout;
  size_t staging_bytes;
  std::shared_ptr<std::byte> staging;
  Network network;
  TransferCounts counts;
  std::shared_ptr<LoanBox> box = std::make_shared<LoanBox>();
  std::unique_ptr<Side> side;
  std::jthread thread;  // Last, so that it ends first.
};

Transfer::Transfer(const TransferOptions& options, Lender lender)
    : state_(std::make_unique<State>(lender.handover, options, lender.cache)) {
  State& state = *state_;
  std::string fingerprint =
      "Warploom " WARPLOOM_VERSION " with " + lender.cache.pages.fingerprint();
  Side::Means means{std::move(lender), state.network, state.counts, std::move(fingerprint),
                    state.timeout};
  if (state.handover == Handover::kGives) {
    state.place.port = state.network.listen(options.place);
    state.name = name_at(state.place);
    state.side = make_giver(std::move(means), state.name);
  } else {
    state.side = make_taker(std::move(means), options.peers);
  }
  state.box->network = &state.network;
  state.thread = std::jthread([&state](const std::stop_token& stop) { state.run(stop); });
}

Transfer::~Transfer() {
  const std::scoped_lock lock(state_->box->mutex);
  state_->box->network = nullptr;
}

const std::string& Transfer::name() const { return state_->name; }

const HostAndPort& Transfer::place() const { return state_->place; }

Borrower Transfer::borrower_for(const Request& request, std::string giver) const {
  auto errand =
      std::make_shared<const Errand>(Prompt{request.cache_salt, request.prompt}, std::move(giver));
  return [box = state_->box, errand](Loan loan) { box->put({errand, std::move(loan)}); };
}

TransferStats Transfer::stats() const {
  return {state_->handover, state_->counts.pages, state_->counts.misses};
}

}  // namespace warploom
