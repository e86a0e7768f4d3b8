// Keeps each request's pages on offer until one claim has had them, or they expire.
#include <algorithm>
#include <deque>
#include <list>
#include <map>
#include <optional>
#include <utility>

#include "base/digest.h"
#include "transfer/side.h"

namespace warploom {
namespace {

constexpr size_t kRememberedOffers = 4096;

uint64_t digest_of(const Prompt& prompt) {
  return warploom::digest_of(std::as_bytes(std::span(prompt.tokens)),
                             warploom::digest_of(std::as_bytes(std::span(prompt.salt))));
}

struct Claim {
  LinkId link = 0;
  WireHeader asked;
};

struct Offer {
  std::shared_ptr<const Errand> errand;
  int replica = 0;
  std::deque<Loan> unsent;
  int end_page = 0;                                    // Of all that was lent.
  std::optional<Side::Clock::time_point> whole_since;  // Its last loan.
  std::optional<Claim> claim;
  int layer = 0;        // How far the first of `unsent` has got:
  int sent_pages = 0;   // these of that layer,
  int state_layer = 0;  // and its state.
};

// Its offer may still be in the engine's mail, or on its way from a router that calls both servers
// at once.
struct EarlyClaim {
  Claim claim;
  Prompt prompt;
  Side::Clock::time_point deadline;
};

class Giver final : public Side {
 public:
  Giver(Means means, std::string name) : means_(std::move(means)), name_(std::move(name)) {}

  void on_accept(LinkId link) override {
    means_.network.send(link, {WireHeader::Kind::kHello}, pack_message(name_, means_.fingerprint));
  }

  void on_message(LinkId link, const WireHeader& header, std::span<std::byte> body) override {
    if (header.kind != WireHeader::Kind::kClaim) throw Error("it sent what is no claim");
    Prompt prompt;
    MessageReader({body.begin(), body.end()}).read(prompt.salt, prompt.tokens);
    for (auto& [id, offer] : offers_) {
      if (offer.claim || offer.errand->prompt != prompt) continue;
      offer.claim = {link, header};
      return;
    }
    // To let it wait would idle its taker, whose queue would then make more offers expire.
    if (const auto late = std::ranges::find(expired_, digest_of(prompt)); late != expired_.end()) {
      expired_.erase(late);
      return cut_short({link, header}, 0);
    }
    early_.push_back({{link, header},
                      std::move(prompt),
                      Clock::now() + (means_.gives_early ? kGrace : Clock::duration())});
  }

  void on_close(LinkId link, const std::string& /*reason*/) override {
    std::erase_if(early_, [&](const EarlyClaim& early) { return early.claim.link == link; });
    end_offers([&](const Offer& offer) { return offer.claim && offer.claim->link == link; });
  }

  void on_loan(const std::shared_ptr<const Errand>& errand, Loan loan) override {
    if (loan.pages.empty() && !loan.is_last) return open(errand, loan);
    const auto found = offers_.find(loan.id);
    if (found == offers_.end()) return;
    Offer& offer = found->second;
    offer.end_page = loan.end_page();
    if (loan.is_last) offer.whole_since = Clock::now();
    offer.unsent.push_back(std::move(loan));
  }

  bool work() override {
    const Clock::time_point now = Clock::now();
    for (; !early_.empty() && early_.front().deadline <= now; early_.pop_front()) {
      cut_short(early_.front().claim, 0);
    }
    // Offers that fill the cache while nobody claims any were abandoned, or their takers are full
    // of requests that wait here. While some are claimed, waiting keeps prefill to decode's pace.
    const bool must_yield = !offers_.empty() && means_.stuck_for() > kGrace;
    const Clock::duration life = must_yield ? Clock::duration(kGrace) : means_.timeout;
    awaits_layers_ = false;
    end_offers([&](Offer& offer) {
      if (offer.claim) return serve(offer);
      if (!offer.whole_since || now < *offer.whole_since + life) return false;
      ++means_.counts.misses;
      if (expired_.size() == kRememberedOffers) expired_.pop_front();
      if (means_.gives_early) expired_.push_back(digest_of(offer.errand->prompt));
      return true;
    });
    return awaits_layers_;
  }

 private:
  void open(const std::shared_ptr<const Errand>& errand, const Loan& loan) {
    Offer& offer = offers_[loan.id] = {errand, loan.replica};
    const auto early = std::ranges::find(early_, errand->prompt, &EarlyClaim::prompt);
    if (early == early_.end()) return;
    offer.claim = early->claim;
    early_.erase(early);
  }

  void end_offers(const auto& is_over) {
    for (auto next = offers_.begin(); next != offers_.end();) {
      const auto offer = next++;
      if (!is_over(offer->second)) continue;
      means_.end_loan({offer->second.replica, offer->first});
      offers_.erase(offer);
    }
  }

  void cut_short(const Claim& claim, int end_page) {
    means_.network.send(claim.link, {WireHeader::Kind::kShort, 0, 0, end_page, claim.asked.claim});
  }

  // Returns whether the claim has had all that it can.
  bool serve(Offer& offer) {
    const Claim& claim = offer.claim.value();
    for (; !offer.unsent.empty(); offer.unsent.pop_front()) {
      if (!send_loan(offer, claim, offer.unsent.front())) return false;
    }
    if (std::max(offer.end_page, claim.asked.first_page) >= claim.asked.end_page) return true;
    if (offer.whole_since) cut_short(claim, offer.end_page);
    return offer.whole_since.has_value();
  }

  // Each layer goes as soon as the loan's step has passed it. Returns whether all have gone.
  bool send_loan(Offer& offer, const Claim& claim, const Loan& loan) {
    WholeCache& cache = means_.cache.pages;
    const int first = std::max(loan.first_page, claim.asked.first_page);
    const int end = std::min(loan.end_page(), claim.asked.end_page);
    if (first >= end) return true;
    const auto most = static_cast<int>(std::max<size_t>(kPieceBytes / cache.page_bytes(), 1));
    for (; offer.layer < cache.layers(); ++offer.layer, offer.sent_pages = 0) {
      if (!cache.has_passed(offer.replica, loan.steps, offer.layer)) {
        awaits_layers_ = true;
        return false;
      }
      while (first + offer.sent_pages < end) {
        const int from = first + offer.sent_pages;
        const int count = std::min(end - from, most);
        const auto fill = [&](std::byte* buffer) {
          cache.copy(offer.replica, PageCopy::Way::kToHost, offer.layer,
                     std::span(loan.pages).subspan(from - loan.first_page, count), buffer);
        };
        const WireHeader header{WireHeader::Kind::kPiece, offer.layer, from, from + count,
                                claim.asked.claim};
        if (!means_.network.send_piece(claim.link, header, count * cache.page_bytes(), fill)) {
          return false;
        }
        offer.sent_pages += count;
      }
    }
    if (loan.state != kNoState && end == loan.end_page() && !send_state(offer, claim, loan)) {
      return false;
    }
    offer.layer = 0;
    means_.counts.pages += end - first;
    return true;
  }

  bool send_state(Offer& offer, const Claim& claim, const Loan& loan) {
    WholeCache& states = means_.cache.states.value();
    for (int& layer = offer.state_layer; layer < states.layers(); ++layer) {
      if (!states.has_passed(offer.replica, loan.steps, layer)) {
        awaits_layers_ = true;
        return false;
      }
      const auto fill = [&](std::byte* buffer) {
        states.copy(offer.replica, PageCopy::Way::kToHost, layer, {&loan.state, 1}, buffer);
      };
      const WireHeader header{WireHeader::Kind::kState, layer, 0, loan.end_page(),
                              claim.asked.claim};
      if (!means_.network.send_piece(claim.link, header, states.page_bytes(), fill)) return false;
    }
    return true;
  }

  Means means_;
  std::string name_;
  std::map<RequestId, Offer> offers_;  // The oldest first.
  std::list<EarlyClaim> early_;        // Likewise.
  std::deque<uint64_t> expired_;       // The digests of offers that a late claim may still ask for.
  bool awaits_layers_ = false;
};

}  // namespace

std::unique_ptr<Side> make_giver(Side::Means means, std::string name) {
  return std::make_unique<Giver>(std::move(means), std::move(name));
}

}  // namespace warploom
