#include "engine/mask_threads.h"

#include <utility>

namespace warploom {

MaskThreads::MaskThreads(int threads, std::function<void(int)> fill) : fill_(std::move(fill)) {
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this](const std::stop_token& stop) {
      std::unique_lock lock(mutex_);
      while (started_.wait(lock, stop, [&] { return next_ < count_; })) work(lock);
    });
  }
}

void MaskThreads::start(int count) {
  {
    const std::scoped_lock lock(mutex_);
    count_ = count;
    next_ = done_ = 0;
  }
  started_.notify_all();
}

void MaskThreads::finish() {
  std::unique_lock lock(mutex_);
  work(lock);
  finished_.wait(lock, [&] { return done_ == count_; });
}

void MaskThreads::work(std::unique_lock<std::mutex>& lock) {
  while (next_ < count_) {
    const int index = next_++;
    lock.unlock();
    fill_(index);
    lock.lock();
    if (++done_ == count_) finished_.notify_one();
  }
}

}  // namespace warploom
