// A giver and a taker over UCX on the loopback interface. The test plays both engines.
#include "transfer/transfer.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "base/error.h"
#include "cpu/cache_port.h"
#include "transfer/network.h"

namespace warploom {
namespace {

constexpr int kLayers = 3;
constexpr int kHeads = 4;
constexpr int kParts = 2;
constexpr int kPages = 12;
constexpr size_t kPartBytes = 128 << 10;  // So that four pages fill a piece.

void wait_until(const auto& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) throw Error("the condition never held");
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

// Lets a test look at pages while they arrive.
class LockedPort final : public CachePort {
 public:
  LockedPort(cpu::HostCachePort port, std::mutex& mutex) : port_(std::move(port)), mutex_(mutex) {}

  std::vector<PageFormat> formats() const override { return port_.formats(); }
  int64_t passed_layers() override { return port_.passed_layers(); }

  void copy(const PageCopy& copy) override {
    const std::scoped_lock lock(mutex_);
    port_.copy(copy);
  }

 private:
  cpu::HostCachePort port_;
  std::mutex& mutex_;
};

// Caches laid out as a GPU's, in which a byte tells where in a prompt's pages it belongs.
class Server {
 public:
  Server(Handover handover, const TransferOptions& options, Parallelism parallelism = {},
         const std::string& contents = "a model") {
    std::vector<std::unique_ptr<CachePort>> ports;
    for (int index = 0; index < parallelism.ranks(); ++index) {
      Rank& rank = ranks_.emplace_back();
      rank.layers = share_of(kLayers, parallelism.pipeline, index / parallelism.tensor);
      rank.heads = kv_heads_of(kHeads, parallelism.tensor, index % parallelism.tensor);
      const size_t page_bytes = kParts * kPartBytes * rank.heads.count;
      rank.bytes.resize(page_bytes * kPages * rank.layers.count);
      CacheMemory memory;
      for (int layer = 0; layer < rank.layers.count; ++layer) {
        memory.push_back({&rank.bytes[page_bytes * kPages * layer],
                          page_bytes,
                          {"a test", kParts, rank.heads.count, kPartBytes}});
      }
      ports.push_back(
          std::make_unique<LockedPort>(cpu::HostCachePort(memory, rank.passed), mutex_));
    }
    cache_ = Caches{{std::move(ports), parallelism, std::vector<int>(kLayers, kHeads), contents}};
    const auto end_loan = [this](const LoanEnd& end) {
      const std::scoped_lock lock(mutex_);
      ended_[end.id] = end.written_pages;
    };
    transfer.emplace(
        options, Lender{handover, true, *cache_, end_loan, [] { return std::chrono::seconds(0); }});
  }

  // Of the first step.
  void pass_layers(int count) {
    for (Rank& rank : ranks_)
      rank.passed = std::clamp(count - rank.layers.first, 0, rank.layers.count);
  }

  void compute(int layer, PageId page, int index) {
    visit(layer, page, index, [](auto part, std::byte value) { std::ranges::fill(part, value); });
  }

  bool holds(int layer, PageId page, int index) {
    bool all = true;
    visit(layer, page, index, [&](auto part, std::byte value) {
      all = all && part.front() == value && std::memcmp(&part[0], &part[1], part.size() - 1) == 0;
    });
    return all;
  }

  std::optional<int> ended(RequestId id) {
    const std::scoped_lock lock(mutex_);
    return ended_.contains(id) ? std::optional(ended_[id]) : std::nullopt;
  }

  int await_end(RequestId id) {
    wait_until([&] { return ended(id).has_value(); });
    return ended(id).value();
  }

 private:
  struct Rank {
    Share layers;
    Share heads;
    std::vector<std::byte> bytes;  // [layers, kPages, kParts, heads, kPartBytes]
    std::atomic<int64_t> passed = 0;
  };

  void visit(int layer, PageId page, int index, const auto& visit_part) {
    const std::scoped_lock lock(mutex_);
    for (Rank& rank : ranks_) {
      if (layer < rank.layers.first || layer >= rank.layers.end()) continue;
      size_t at = ((layer - rank.layers.first) * kPages + page) * kParts * rank.heads.count;
      for (int part = 0; part < kParts; ++part) {
        for (int head = rank.heads.first; head < rank.heads.end(); ++head) {
          visit_part(std::span(rank.bytes).subspan(kPartBytes * at++, kPartBytes),
                     std::byte(1 + ((index * kLayers + layer) * kParts + part) * kHeads + head));
        }
      }
    }
  }

  std::mutex mutex_;  // Guards the ranks' bytes and ended_.
  std::deque<Rank> ranks_;
  std::optional<Caches> cache_;
  std::map<RequestId, int> ended_;

 public:
  std::optional<Transfer> transfer;  // Last, as its thread uses the rest.
};

class TransferTest : public testing::Test {
 protected:
  static void SetUpTestSuite() { setenv("UCX_NET_DEVICES", "lo", 1); }

  void start_giver(Parallelism parallelism = {}, double timeout_seconds = 60, int port = 0) {
    giver_.emplace(Handover::kGives, TransferOptions{{"127.0.0.1", port}, {}, timeout_seconds},
                   parallelism);
    name_ = giver_->transfer->name();
    place_ = giver_->transfer->place();
    for (int layer = 0; layer < kLayers; ++layer) {
      for (int index = 0; index < std::ssize(given_); ++index) {
        giver_->compute(layer, given_[index], index);
      }
    }
  }

  void start_taker(Parallelism parallelism = {}, double timeout_seconds = 60,
                   const std::string& contents = "a model") {
    taker_.emplace(Handover::kTakes, TransferOptions{{}, {place_}, timeout_seconds}, parallelism,
                   contents);
  }

  // The prompt's first `pages`, all in the first step.
  Borrower offer(RequestId id, int pages = 9, bool is_last = true) {
    Borrower borrower = giver_->transfer->borrower_for(request_, {});
    borrower({.id = id});
    borrower({0, id, 0, {given_.begin(), given_.begin() + pages}, 1, is_last});
    return borrower;
  }

  void take(RequestId id, int first = 0, int64_t steps = 0) {
    const Borrower borrower = taker_->transfer->borrower_for(request_, name_);
    borrower({.id = id});
    borrower({0, id, first, {taken_.begin() + first, taken_.end()}, steps, true});
  }

  // How many of the prompt's pages the taker has in that layer.
  int pages_in(int layer) {
    int pages = 0;
    for (int index = 0; index < std::ssize(taken_); ++index) {
      pages += taker_->holds(layer, taken_[index], index) ? 1 : 0;
    }
    return pages;
  }

  void expect_all_taken(RequestId id) {
    EXPECT_EQ(taker_->await_end(id), 9);
    for (int layer = 0; layer < kLayers; ++layer) EXPECT_EQ(pages_in(layer), 9) << layer;
  }

  Request request_{.prompt = std::vector<TokenId>(9 * kPageTokens + 1, 7)};
  std::vector<PageId> given_{3, 1, 4, 11, 5, 9, 2, 6, 0};
  std::vector<PageId> taken_{2, 7, 1, 8, 10, 0, 4, 5, 9};
  std::string name_;
  HostAndPort place_;
  std::optional<Server> giver_;
  std::optional<Server> taker_;
};

TEST_F(TransferTest, MovesPagesBetweenAnyTwoLayouts) {
  const std::vector<Parallelism> layouts{{}, {.tensor = 3, .pipeline = 2}, {.tensor = 8}};
  for (size_t i = 0; i < layouts.size(); ++i) {
    start_giver(layouts[i]);
    start_taker(layouts[(i + 1) % layouts.size()]);
    giver_->pass_layers(kLayers);
    offer(1);
    take(2);
    expect_all_taken(2);
    giver_->await_end(1);
    EXPECT_EQ(giver_->transfer->stats().pages, 9);
    EXPECT_EQ(taker_->transfer->stats().misses, 0);
  }
}

TEST_F(TransferTest, SendsEachLayerOnceTheStepHasPassedIt) {
  start_giver({.pipeline = 2});
  start_taker();
  take(2);  // Before the offer.
  offer(1);
  for (int layer = 0; layer < kLayers; ++layer) {
    EXPECT_EQ(pages_in(layer), 0);
    EXPECT_FALSE(taker_->ended(2));
    giver_->pass_layers(layer + 1);
    wait_until([&] { return pages_in(layer) == 9; });
  }
  EXPECT_EQ(taker_->await_end(2), 9);
}

TEST_F(TransferTest, WritesNoPageThatAStepMayStillUse) {
  start_giver();
  start_taker();
  giver_->pass_layers(kLayers);
  offer(1);
  offer(2);
  taker_->pass_layers(kLayers - 1);
  take(3, 0, 1);
  take(4, 8);  // It overtakes the other.
  EXPECT_EQ(taker_->await_end(4), 1);
  EXPECT_EQ(pages_in(0), 1);
  taker_->pass_layers(kLayers);
  expect_all_taken(3);
}

TEST_F(TransferTest, AClaimForNothingEndsTheOffer) {
  start_giver();
  start_taker();
  offer(1);
  take(2, 9);
  giver_->await_end(1);
  EXPECT_EQ(giver_->transfer->stats().pages + giver_->transfer->stats().misses, 0);
}

TEST_F(TransferTest, KeepsThePagesOfAnOfferThatIsCutShort) {
  start_giver();
  start_taker();
  giver_->pass_layers(kLayers);
  const Borrower borrower = offer(1, 5, false);
  take(2, 1);
  borrower({.id = 1, .first_page = 5, .is_last = true});
  EXPECT_EQ(taker_->await_end(2), 4);
  EXPECT_EQ(taker_->transfer->stats().misses, 1);
}

TEST_F(TransferTest, GivesNoPagesOfAnotherPromptOrSaltAndLetsTheOfferExpire) {
  start_giver({}, 1);
  start_taker();
  giver_->pass_layers(kLayers);
  offer(1);
  request_.cache_salt = "salt";
  take(2);
  request_.cache_salt.clear();
  ++request_.prompt[3];
  take(3);
  EXPECT_EQ(taker_->await_end(2) + taker_->await_end(3), 0);
  giver_->await_end(1);
  EXPECT_EQ(giver_->transfer->stats().misses, 1);
}

// Unlike an early claim, it does not get the offer that follows it.
TEST_F(TransferTest, RefusesALateClaimAtOnce) {
  start_giver({}, 0.5);
  start_taker();
  giver_->pass_layers(kLayers);
  offer(1);
  giver_->await_end(1);
  take(2);
  ++request_.prompt[0];
  offer(3);
  take(4, 9);
  giver_->await_end(3);  // So the first claim has arrived.
  --request_.prompt[0];
  offer(5);
  EXPECT_EQ(taker_->await_end(2), 0);
}

TEST_F(TransferTest, TakesNoPagesOfAnotherModel) {
  start_giver();
  start_taker({}, 60, "another model");
  giver_->pass_layers(kLayers);
  offer(1);
  take(2);
  EXPECT_EQ(taker_->await_end(2), 0);
  giver_->await_end(1);
  EXPECT_EQ(giver_->transfer->stats().pages, 0);
}

TEST_F(TransferTest, StopsWaitingForASilentGiver) {
  start_giver();
  start_taker({}, 0.3);
  giver_->pass_layers(1);
  offer(1);
  take(2);
  EXPECT_EQ(taker_->await_end(2), 0);
}

// More often than there are buffers, so that a lost one would show.
TEST_F(TransferTest, OutlivesGiversThatEndInMidTransfer) {
  start_giver();
  start_taker();
  for (RequestId id = 1; id <= Network::kBuffers + 1; ++id) {
    giver_->pass_layers(kLayers - 1);
    offer(id);
    taker_->compute(0, taken_[0], 1);
    take(id);
    wait_until([&] { return taker_->holds(0, taken_[0], 0); });
    giver_.reset();
    EXPECT_EQ(taker_->await_end(id), 0);
    start_giver({}, 60, place_.port);
  }
  giver_->pass_layers(kLayers);
  offer(100);
  take(100);
  expect_all_taken(100);
}

TEST_F(TransferTest, OutlivesTakersThatEndInMidTransfer) {
  start_giver();
  giver_->pass_layers(kLayers - 1);
  for (RequestId id = 1; id <= Network::kBuffers + 1; ++id) {
    start_taker();
    offer(id);
    take(id);
    wait_until([&] { return taker_->holds(0, taken_[0], 0); });
    taker_.reset();
    giver_->await_end(id);
  }
  start_taker();
  giver_->pass_layers(kLayers);
  offer(100);
  take(100);
  expect_all_taken(100);
}

TEST(HostAndPort, ReadsNamesAndBothKindsOfAddress) {
  for (const char* text : {"prefill-0.svc:5600", "192.0.2.1:1", "[::1]:65535"}) {
    EXPECT_EQ(HostAndPort::parse(text).value().text(), text);
  }
  for (const char* text : {"", "a", "a:", ":1", "a:0", "a:65536", "a:1x", "::1:5", "http://a:1"}) {
    EXPECT_FALSE(HostAndPort::parse(text)) << text;
  }
}

}  // namespace
}  // namespace warploom
