#include "engine/mask_threads.h"

#include <utility>

namespace warploom {

MaskThreads::MaskThreads(int threads, std::function<void(int)> fill) : fill_(std::move(fill)) {
  for (int i = 0; i < threads; ++i) {
    workers_.add([this] {
      std::unique_lock lock(workers_.mutex());
      while (workers_.wait(lock, [&] { return next_ < count_; })) work(lock);
    });
  }
}

void MaskThreads::start(int count) {
  {
    const std::scoped_lock lock(workers_.mutex());
    count_ = count;
    next_ = done_ = 0;
  }
  workers_.wake();
}

void MaskThreads::finish() {
  std::unique_lock lock(workers_.mutex());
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
