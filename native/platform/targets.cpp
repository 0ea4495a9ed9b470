#include "platform/targets.hpp"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#endif

#include "runtime/tensor.hpp"

namespace sonnx {

// setup.py lists the targets in SONNX_TARGETS, as TARGET(name, whether this CPU runs it).
#define TARGET(name, runs) \
  namespace name {         \
  Kernels table();         \
  }
SONNX_TARGETS
#undef TARGET

namespace {

#if defined(__aarch64__) && defined(__linux__)
bool has_dotprod() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#elif defined(__aarch64__) && defined(__APPLE__)
bool has_dotprod() {
  int has = 0;
  size_t size = sizeof has;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &has, &size, nullptr, 0) == 0 && has != 0;
}
#elif defined(__aarch64__)
bool has_dotprod() { return false; }
#elif defined(__x86_64__)
// Older compilers' __builtin_cpu_supports does not know it.
[[maybe_unused]] bool has_avx_vnni() {
  unsigned a = 0, b = 0, c = 0, d = 0;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1U << 4) != 0;
}
#endif

std::vector<Kernels> detect() {
  std::vector<Kernels> targets;
#define TARGET(name, runs) \
  if (runs) targets.push_back(name::table());
  SONNX_TARGETS
#undef TARGET
  return targets;
}

}  // namespace

const std::vector<Kernels>& available_targets() {
  static const auto& targets = *new std::vector<Kernels>(detect());  // a thread may run on while the process exits
  return targets;
}

const Kernels& target_named(const std::string& name) {
  for (const Kernels& target : available_targets()) {
    if (name == target.name) return target;
  }
  throw Unsupported("this CPU has no instruction set named " + name);
}

}  // namespace sonnx
