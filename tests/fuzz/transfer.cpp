// The input is what a peer sends to a giver, if its first byte is even, or else to a taker. Each
// message is a WireHeader, two bytes of length and a body. Whatever it says, only lent pages may be
// read or written, and the loan must end exactly once when the peer leaves.
#include <cstring>
#include <thread>

#include "cpu/cache_port.h"
#include "fuzz/targets.h"
#include "transfer/side.h"

namespace warploom {
namespace {

constexpr LinkId kLink = 1;
constexpr int kLayers = 2;
constexpr int kPages = 5;
constexpr size_t kPageBytes = 4;
constexpr std::byte kLent{1};
constexpr std::byte kPrivate{2};

thread_local bool has_connected = false;

}  // namespace

// The linker takes this network in place of UCX's.
class Network::State {};
// NOLINTBEGIN(readability-convert-member-functions-to-static,performance-unnecessary-value-param)
Network::Network(std::span<std::byte> /*staging*/, Duration /*timeout*/) {}
Network::~Network() = default;
int Network::listen(const HostAndPort& place) { return place.port; }
void Network::close(LinkId /*link*/, const std::string& /*reason*/) {}
void Network::send(LinkId /*link*/, const WireHeader& /*header*/, Message /*body*/) {}
bool Network::progress(Listener& /*listener*/) { return false; }
void Network::sleep(Duration /*longest*/) {}
void Network::wake() {}

LinkId Network::connect(const SocketAddress& /*address*/) {
  has_connected = true;
  return kLink;
}

bool Network::send_piece(LinkId /*link*/, const WireHeader& /*header*/, size_t bytes,
                         const std::function<void(std::byte*)>& fill) {
  std::vector<std::byte> piece(bytes);
  fill(piece.data());
  if (std::ranges::count(piece, kLent) != std::ssize(piece)) throw Error("it gave another page");
  return true;
}
// NOLINTEND(readability-convert-member-functions-to-static,performance-unnecessary-value-param)

namespace fuzz {
namespace {

// [kLayers, kPages, kPageBytes], of which the odd pages are lent.
class Memory {
 public:
  Memory() {
    for (size_t i = 0; i < bytes_.size(); ++i) bytes_[i] = is_lent(i) ? kLent : kPrivate;
  }

  WholeCache as_cache() {
    CacheMemory layers;
    for (int layer = 0; layer < kLayers; ++layer) {
      layers.push_back({&bytes_[kPageBytes * kPages * layer], kPageBytes, {"", 1, 1, kPageBytes}});
    }
    std::vector<std::unique_ptr<CachePort>> ports;
    ports.push_back(std::make_unique<cpu::HostCachePort>(layers, passed_));
    return {std::move(ports), {}, std::vector<int>(kLayers, 1), ""};
  }

  void check_untouched() const {
    for (size_t i = 0; i < bytes_.size(); ++i) {
      if (!is_lent(i) && bytes_[i] != kPrivate) throw Error("it wrote another page");
    }
  }

 private:
  static bool is_lent(size_t byte) { return byte / kPageBytes % kPages % 2 == 1; }

  std::vector<std::byte> bytes_ = std::vector<std::byte>(kPageBytes * kPages * kLayers);
  std::atomic<int64_t> passed_ = kLayers;
};

// Returns false if the link is to be closed.
bool deliver(Side& side, std::string_view& input) {
  WireHeader header;
  uint16_t length = 0;
  if (input.size() < sizeof(header) + sizeof(length)) return false;
  std::memcpy(&header, input.data(), sizeof(header));
  std::memcpy(&length, input.data() + sizeof(header), sizeof(length));
  input.remove_prefix(sizeof(header) + sizeof(length));
  const auto given = std::as_bytes(std::span(input.substr(0, length)));
  input.remove_prefix(given.size());
  Message body(given.begin(), given.end());
  try {
    side.on_message(kLink, header, body);
  } catch (const Error&) {
    return false;
  }
  side.work();
  return true;
}

}  // namespace

void transfer(std::string_view input) {
  if (input.empty()) return;
  const bool gives = input[0] % 2 == 0;
  const bool has_state = input[0] / 2 % 2 != 0;
  input.remove_prefix(1);

  Memory pages;
  Memory states;
  Caches caches{pages.as_cache(), has_state ? std::optional(states.as_cache()) : std::nullopt};
  std::vector<LoanEnd> ends;
  const Lender lender{gives ? Handover::kGives : Handover::kTakes, /*gives_early=*/true, caches,
                      [&](const LoanEnd& end) { ends.push_back(end); },
                      [] { return std::chrono::seconds(0); }};
  Network network({}, {});
  TransferCounts counts;
  const Side::Means means{lender, network, counts, "model", std::chrono::hours(1)};
  const auto side = gives ? make_giver(means, "giver") : make_taker(means, {{"127.0.0.1", 1}});
  const auto errand = std::make_shared<const Errand>(Prompt{"salt", {7}}, "giver");
  side->on_loan(errand, {.id = 1});
  side->on_loan(errand, {0, 1, gives ? 0 : 1, {3, 1}, 1, true, has_state ? 1 : kNoState});
  for (has_connected = gives; !has_connected; std::this_thread::yield()) side->work();

  while (deliver(*side, input)) {
  }
  if (gives) {  // An offer that nobody has claimed would wait.
    Message claim = pack_message(errand->prompt.salt, errand->prompt.tokens);
    side->on_message(kLink, {WireHeader::Kind::kClaim}, claim);
  }
  side->on_close(kLink, "the peer has left");
  side->work();

  pages.check_untouched();
  states.check_untouched();
  if (ends.size() != 1 || ends[0].written_pages < 0 || ends[0].written_pages > 2) {
    throw Error("the loan did not end once, with some of its pages");
  }
}

}  // namespace fuzz
}  // namespace warploom
