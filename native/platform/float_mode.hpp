// A thread's floating-point mode. Libraries set flush-to-zero in it, some merely by being loaded.
#pragma once

#include <cstdint>

namespace sonnx {

// While it lives, the thread rounds to nearest and keeps subnormal numbers.
class DefaultFloatMode {
 public:
  DefaultFloatMode() : callers_(read() & kChoices) {
    if (callers_) write(read() & ~kChoices);
  }
  ~DefaultFloatMode() {
    if (callers_) write(read() | callers_);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kChoices = 0xE040;  // of MXCSR: FTZ, the rounding mode, DAZ
  static uint64_t read() { return __builtin_ia32_stmxcsr(); }
  static void write(uint64_t mode) { __builtin_ia32_ldmxcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kChoices = 0x1C80000;  // of FPCR: FZ, the rounding mode, FZ16
  static uint64_t read() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr uint64_t kChoices = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t) {}
#endif

  uint64_t callers_;
};

}  // namespace sonnx
