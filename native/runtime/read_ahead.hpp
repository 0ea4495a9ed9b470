// A decoder waits for its weights, yet memory is idle during the small steps between two products. So each product
// remembers the weights that followed its own, and idle workers prefetch their share of those.
#pragma once

#include <atomic>
#include <cstdint>

namespace sonnx {

struct Extent {
  const char* data = nullptr;
  int64_t bytes = 0;
};

// It is only ever a hint, so it may be stale, or half written by another run.
class ReadAhead {
 public:
  explicit ReadAhead(Extent weights) : own_(weights) {}

  Extent next() const { return {data_.load(std::memory_order_relaxed), bytes_.load(std::memory_order_relaxed)}; }

  void precedes(const ReadAhead& other) {
    if (next().data == other.own_.data) return;  // so that runs which overlap share the cache line
    data_.store(other.own_.data, std::memory_order_relaxed);
    bytes_.store(other.own_.bytes, std::memory_order_relaxed);
  }

 private:
  Extent own_;
  std::atomic<const char*> data_{nullptr};
  std::atomic<int64_t> bytes_{0};
};

}  // namespace sonnx
