#include "platform/prefetch.hpp"

namespace sonnx {
namespace {

bool has_ample_hardware_prefetch() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

}  // namespace

const int64_t fetch_distance = has_ample_hardware_prefetch() ? 0 : 4096;

}  // namespace sonnx
