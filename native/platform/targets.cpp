#include "platform/targets.hpp"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "runtime/tensor.hpp"

namespace sonnx {

// clang-format off
namespace scalar { Kernels table(); }
namespace avx2 { Kernels table(); }
namespace avx512 { Kernels table(); }
namespace neon { Kernels table(); }
namespace neon_dot { Kernels table(); }
// clang-format on

namespace {

std::vector<Kernels> detect() {
  std::vector<Kernels> targets{scalar::table()};
#if defined(__x86_64__)
  // Every CPU with these three also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2"))
    return targets;
  targets.push_back(avx2::table());
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
    targets.push_back(avx512::table());
  }
#elif defined(__aarch64__)
  targets.push_back(neon::table());
#ifdef __linux__
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) targets.push_back(neon_dot::table());
#endif
#endif
  return targets;
}

}  // namespace

const std::vector<Kernels>& available_targets() {
  static const std::vector<Kernels> targets = detect();
  return targets;
}

const Kernels& target_named(const std::string& name) {
  for (const Kernels& target : available_targets()) {
    if (name == target.name) return target;
  }
  throw Unsupported("this CPU has no instruction set named " + name);
}

}  // namespace sonnx
