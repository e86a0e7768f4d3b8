// Fills the pages that each request lends with those of the giver that it names. It connects only
// to its own list of peers, and learns their names from them.
#include <algorithm>
#include <future>
#include <map>
#include <optional>
#include <utility>

#include "base/excerpt.h"
#include "base/log.h"
#include "transfer/side.h"

namespace warploom {
namespace {

struct Peer {
  enum class State : uint8_t { kIdle, kResolving, kConnecting, kOpen };

  HostAndPort place;
  State state = State::kIdle;
  Side::Clock::time_point since;  // Of kConnecting.
  std::future<SocketAddress> address;
  LinkId link = 0;
  std::string name;  // These two, in kOpen.
  std::string fingerprint;
  std::string trouble;  // Why it is idle, if it has been tried.
};

struct Pull {
  std::shared_ptr<const Errand> errand;
  Loan loan;
  int end_page = 0;         // Of those that may still come.
  std::vector<int> layers;  // How many each of the loan's pages has.
  Side::Clock::time_point news = Side::Clock::now();
  bool has_called_peers = false;
  LinkId link = 0;  // From its claim on.
  std::string failure;
  int state_layers = 0;  // That have come.
};

class Taker final : public Side {
 public:
  Taker(Means means, const std::vector<HostAndPort>& peers) : means_(std::move(means)) {
    for (const HostAndPort& place : peers) peers_.push_back({place});
  }

  void on_accept(LinkId /*link*/) override {}  // It does not listen.

  void on_message(LinkId link, const WireHeader& header, std::span<std::byte> body) override {
    if (header.kind == WireHeader::Kind::kHello) {
      Peer& peer = peer_of(link);
      MessageReader({body.begin(), body.end()}).read(peer.name, peer.fingerprint);
      peer.state = Peer::State::kOpen;
      return;
    }
    const auto found = pulls_.find(header.claim);
    if (found == pulls_.end() || found->second.link != link) return;  // It has timed out.
    Pull& pull = found->second;
    pull.news = Clock::now();
    if (header.kind == WireHeader::Kind::kPiece) return store(pull, header, body);
    if (header.kind == WireHeader::Kind::kState) return store_state(pull, header, body);
    pull.end_page = std::clamp(header.end_page, pull.loan.first_page, pull.end_page);
  }

  void on_close(LinkId link, const std::string& reason) override {
    Peer& peer = peer_of(link);
    peer = {.place = peer.place, .trouble = reason};
    for (auto& [id, pull] : pulls_) {
      if (pull.link == link) pull.failure = fmt::format("{}: {}", peer.place.text(), reason);
    }
  }

  // A request that lends no page still makes its claim, which frees the giver's.
  void on_loan(const std::shared_ptr<const Errand>& errand, Loan loan) override {
    if (!loan.is_last) return;
    pulls_[loan.id] = {errand, loan, loan.end_page(), std::vector<int>(loan.pages.size())};
  }

  bool work() override {
    bool polls = false;
    for (auto next = pulls_.begin(); next != pulls_.end();) {
      Pull& pull = (next++)->second;
      if (pull.link == 0) claim(pull);
      if (Clock::now() > pull.news + means_.timeout) pull.failure = "--kv-timeout has passed";
      if ((pull.link != 0 && has_all_that_may_come(pull)) || !pull.failure.empty()) {
        finish(pull);
      } else if (pull.link == 0) {
        polls = true;
      }
    }
    for (Peer& peer : peers_) advance(peer);
    return polls;
  }

 private:
  Peer& peer_of(LinkId link) { return *std::ranges::find(peers_, link, &Peer::link); }

  void advance(Peer& peer) {
    if (peer.state == Peer::State::kConnecting && Clock::now() > peer.since + means_.timeout) {
      means_.network.close(peer.link, "it said no hello");
    }
    if (peer.state != Peer::State::kResolving ||
        peer.address.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
      return;
    }
    try {
      peer.link = means_.network.connect(peer.address.get());
      peer.state = Peer::State::kConnecting;
      peer.since = Clock::now();
    } catch (const InputError& error) {
      peer = {.place = peer.place, .trouble = error.what()};
    }
  }

  // Null while the pull has to wait, or if it has failed.
  const Peer* find_giver(Pull& pull) {
    for (const Peer& peer : peers_) {
      if (peer.state == Peer::State::kOpen && peer.name == pull.errand->giver) return &peer;
    }
    bool may_come = false;
    std::string troubles;
    for (Peer& peer : peers_) {
      if (peer.state == Peer::State::kIdle && !pull.has_called_peers) {
        peer.state = Peer::State::kResolving;
        peer.address = std::async(std::launch::async, SocketAddress::of, peer.place);
      }
      if (peer.state == Peer::State::kOpen) continue;
      const bool is_idle = peer.state == Peer::State::kIdle;
      may_come = may_come || !is_idle;
      troubles += fmt::format("; {}: {}", peer.place.text(), is_idle ? peer.trouble : "no answer");
    }
    pull.has_called_peers = true;
    if (!may_come || Clock::now() > pull.news + kGrace) {
      pull.failure = "its prefill server is none of --kv-peers that answer" + troubles;
    }
    return nullptr;
  }

  bool is_in_use(const Loan& loan) {
    const auto uses = [&](WholeCache& cache) {
      return !cache.has_passed(loan.replica, loan.steps, cache.layers() - 1);
    };
    return uses(means_.cache.pages) || (means_.cache.states && uses(*means_.cache.states));
  }

  // Pieces are stored as they come, so it waits until no step can still be using the pages.
  void claim(Pull& pull) {
    const Peer* giver = find_giver(pull);
    if (giver == nullptr) return;
    const Loan& loan = pull.loan;
    int end_page = loan.end_page();
    if (giver->fingerprint != means_.fingerprint) {
      pull.failure = fmt::format("{} runs {}, and this server {}", giver->place.text(),
                                 excerpt(giver->fingerprint), means_.fingerprint);
      end_page = loan.first_page;
    } else if (!loan.pages.empty() && is_in_use(loan)) {
      return;
    }
    const Prompt& prompt = pull.errand->prompt;
    pull.link = giver->link;
    means_.network.send(pull.link,
                        {WireHeader::Kind::kClaim, 0, loan.first_page, end_page, loan.id},
                        pack_message(prompt.salt, prompt.tokens));
  }

  void store(Pull& pull, const WireHeader& piece, std::span<std::byte> body) {
    WholeCache& cache = means_.cache.pages;
    const Loan& loan = pull.loan;
    if (piece.layer < 0 || piece.layer >= cache.layers() || piece.first_page < loan.first_page ||
        piece.end_page < piece.first_page || piece.end_page > loan.end_page() ||
        body.size() != (piece.end_page - piece.first_page) * cache.page_bytes()) {
      throw Error("it sent pages that were not claimed");
    }
    const int first = piece.first_page - loan.first_page;
    const int count = piece.end_page - piece.first_page;
    cache.copy(loan.replica, PageCopy::Way::kToCache, piece.layer,
               std::span(loan.pages).subspan(first, count), body.data());
    for (int& layers : std::span(pull.layers).subspan(first, count)) ++layers;
  }

  void store_state(Pull& pull, const WireHeader& piece, std::span<std::byte> body) {
    std::optional<WholeCache>& states = means_.cache.states;
    const Loan& loan = pull.loan;
    if (!states || loan.state == kNoState || piece.layer < 0 || piece.layer >= states->layers() ||
        piece.end_page != loan.end_page() || body.size() != states->page_bytes()) {
      throw Error("it sent a state that was not claimed");
    }
    states->copy(loan.replica, PageCopy::Way::kToCache, piece.layer, {&loan.state, 1}, body.data());
    ++pull.state_layers;
  }

  // The pages that are of use.
  int written(const Pull& pull) const {
    const auto lacking = std::ranges::find_if(
        pull.layers, [&](int layers) { return layers != means_.cache.pages.layers(); });
    if (pull.loan.state != kNoState &&
        (lacking != pull.layers.end() ||
         pull.state_layers != means_.cache.states.value().layers())) {
      return 0;
    }
    return static_cast<int>(lacking - pull.layers.begin());
  }

  bool has_all_that_may_come(const Pull& pull) const {
    const Loan& loan = pull.loan;
    if (loan.state != kNoState && pull.end_page < loan.end_page()) return true;
    return loan.first_page + written(pull) >= pull.end_page;
  }

  void finish(const Pull& pull) {
    const LoanEnd end{pull.loan.replica, pull.loan.id, written(pull)};
    means_.counts.pages += end.written_pages;
    if (const auto missing = std::ssize(pull.layers) - end.written_pages; missing > 0) {
      ++means_.counts.misses;
      log(LogLevel::kWarning, "{} pages of a prompt did not come: {}", missing,
          pull.failure.empty() ? "its prefill server does not have them" : pull.failure);
    }
    means_.end_loan(end);
    pulls_.erase(end.id);
  }

  Means means_;
  std::vector<Peer> peers_;
  std::map<RequestId, Pull> pulls_;  // The id is also the number of its claim.
};

}  // namespace

std::unique_ptr<Side> make_taker(Side::Means means, const std::vector<HostAndPort>& peers) {
  return std::make_unique<Taker>(std::move(means), peers);
}

}  // namespace warploom
