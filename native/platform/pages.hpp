// Memory straight from the operating system.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <memory>
#include <new>

namespace sonnx {

constexpr int64_t kHugePage = 2 << 20;

inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
}

// For memory that is only written here and there.
inline void avoid_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_NOHUGEPAGE
  madvise(data, bytes, MADV_NOHUGEPAGE);
#endif
}

// Zeros. Pages that are never touched cost nothing.
inline std::shared_ptr<void> map_pages(int64_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  return {data, [bytes](void* start) { munmap(start, bytes); }};
}

}  // namespace sonnx
