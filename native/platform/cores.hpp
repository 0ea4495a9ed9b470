// Spinning on a core, and moving off one.
#pragma once

#include <sched.h>

#include <chrono>

namespace sonnx {

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// The scheduler tends to wake a worker on the core that woke it, and may leave both there for a long time.
class Placement {
 public:
#ifdef __linux__
  static int core() { return sched_getcpu(); }

  void leave(int taken) {
    if (taken < 0 || taken != core() || std::chrono::steady_clock::now() < next_try_) return;
    next_try_ = std::chrono::steady_clock::now() + std::chrono::milliseconds(5);
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
    cpu_set_t others = allowed;
    CPU_CLR(taken, &others);
    if (sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
  }

 private:
  std::chrono::steady_clock::time_point next_try_;
#else
  static int core() { return -1; }
  void leave(int) {}
#endif
};

}  // namespace sonnx
