#include "runtime/memory.hpp"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include <cstdlib>
#include <cstring>
#include <new>

#include "platform/pages.hpp"

namespace sonnx {
namespace {

constexpr int64_t kLine = 64;

// Four classes to each doubling.
int64_t bytes_of(int size_class) { return int64_t{4 + size_class % 4} << (size_class / 4 + 6); }

int class_of(int64_t bytes) {
  if (bytes <= bytes_of(0)) return 0;
  const int shift = 61 - __builtin_clzll(bytes - 1);
  return (shift - 6) * 4 + static_cast<int>((bytes - 1) >> shift) - 3;
}

char* aligned(char* data, int64_t to) { return data + -reinterpret_cast<uintptr_t>(data) % to; }

// Not aligned: glibc recycles large blocks from malloc, but maps aligned ones anew each time.
char* from_heap(int64_t bytes) {
  auto* data = static_cast<char*>(std::malloc(bytes));
  if (!data) throw std::bad_alloc();
  if (bytes >= 2 * kHugePage) {
    char* first = aligned(data, kHugePage);
    prefer_huge_pages(first, (data + bytes - first) / kHugePage * kHugePage);
  }
  return data;
}

class TryLock {
 public:
  explicit TryLock(std::atomic_flag& flag) : flag_(flag), held_(!flag.test_and_set(std::memory_order_acquire)) {}
  TryLock(const TryLock&) = delete;
  TryLock& operator=(const TryLock&) = delete;
  ~TryLock() {
    if (held_) flag_.clear(std::memory_order_release);
  }
  explicit operator bool() const { return held_; }

 private:
  std::atomic_flag& flag_;
  bool held_;
};

}  // namespace

struct Arena::Block final : Storage {
  std::weak_ptr<Arena> home;
  char* data = nullptr;
  int size_class = 0;

  ~Block() override {
    if (const auto arena = home.lock()) {
      if (const TryLock lock{arena->busy_}; lock && bytes_of(size_class) <= arena->room_) {
        auto& spares = arena->spares_[size_class];
        try {
          spares.push_back({data, arena->runs_});
          arena->room_ -= bytes_of(size_class);
          return;
        } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the block is freed instead
        }
      }
    }
    std::free(data);
  }
};

Arena::~Arena() {
  for (const auto& spares : spares_) {
    for (const Spare& spare : spares) std::free(spare.data);
  }
}

std::shared_ptr<Storage> Arena::take(int64_t bytes, char*& data) {
  auto block = std::make_shared<Block>();
  const int fitting = block->size_class = class_of(bytes + 2 * kLine);
  if (const TryLock lock{busy_}) {
    for (int size_class = fitting; size_class < fitting + 4 && !block->data; ++size_class) {
      if (spares_[size_class].empty()) continue;
      block->data = spares_[size_class].back().data;
      block->size_class = size_class;
      spares_[size_class].pop_back();
      room_ += bytes_of(size_class);
    }
  }
  if (!block->data) block->data = from_heap(bytes_of(fitting));
  block->home = weak_from_this();
  block->own_bytes = bytes_of(block->size_class);
  data = aligned(block->data, kLine);
#ifdef __SANITIZE_ADDRESS__
  __asan_poison_memory_region(block->data, block->own_bytes);
  __asan_unpoison_memory_region(data, bytes + kLine);
#endif
  return block;
}

void Arena::end_run() {
  const TryLock lock{busy_};
  if (!lock) return;
  ++runs_;
  for (int size_class = 0; size_class < kClasses; ++size_class) {
    auto& spares = spares_[size_class];
    auto recent = spares.begin();
    for (; recent != spares.end() && recent->last_run + runs_kept_ < runs_; ++recent) {
      std::free(recent->data);
      room_ += bytes_of(size_class);
    }
    spares.erase(spares.begin(), recent);
  }
}

char* WeightStore::take(int64_t bytes) {
  bytes = round_up(bytes, kLine);
  if (char* data = nullptr; arena_) {
    mappings_.emplace_back(arena_->take(bytes, data));
    return static_cast<char*>(std::memset(data, 0, bytes + kLine));
  }
  total_ += bytes;
  if (end_ - next_ < bytes + kLine) {
    // A small model should not pay for a huge page.
    const bool huge = total_ >= kHugePage / 2;
    const int64_t size = huge ? round_up(bytes, kHugePage) + 16 * kHugePage : std::max(2 * total_, int64_t{1} << 14);
    next_ = static_cast<char*>(mappings_.emplace_back(map_pages(size)).get());
    end_ = next_ + size;
    if (huge) {
      next_ = aligned(next_, kHugePage);
      prefer_huge_pages(next_, end_ - next_);
    }
  }
  next_ += bytes;
  return next_ - bytes;
}

}  // namespace sonnx
