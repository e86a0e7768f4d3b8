#include "capi/caller_mask.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace warploom::capi {
namespace {

thread_local bool masks_muted = false;

}  // namespace

CallerMask::Muted::Muted() { masks_muted = true; }

CallerMask::Muted::~Muted() { masks_muted = false; }

class CallerMask::Matcher : public TokenMatcher {
 public:
  explicit Matcher(std::shared_ptr<const CallerMask> owner) : owner_(std::move(owner)) {}

  bool narrow(std::span<MaskWord> mask) override {
    if (masks_muted) return true;
    const std::scoped_lock lock(owner_->mutex_);
    if (owner_->callback_ == nullptr) return true;
    if (!owner_->callback_(owner_->user_data_, generated_.data(), generated_.size(), mask.data(),
                           mask.size())) {
      throw Error("the mask callback failed");
    }
    return std::ranges::any_of(owner_->end_tokens_,
                               [&](TokenId token) { return allows(mask.data(), token); });
  }

  void accept(TokenId token) override { generated_.push_back(token); }

 private:
  std::shared_ptr<const CallerMask> owner_;
  std::vector<TokenId> generated_;
};

CallerMask::CallerMask(warploom_mask_fn callback, void* user_data, std::vector<TokenId> end_tokens)
    : callback_(callback), user_data_(user_data), end_tokens_(std::move(end_tokens)) {}

std::unique_ptr<TokenMatcher> CallerMask::start() const {
  return std::make_unique<Matcher>(shared_from_this());
}

void CallerMask::revoke() {
  const std::scoped_lock lock(mutex_);
  callback_ = nullptr;
}

}  // namespace warploom::capi
