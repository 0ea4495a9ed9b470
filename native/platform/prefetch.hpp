// How far ahead of a single stream of reads to prefetch.
#pragma once

#include <cstdint>

namespace sonnx {

// In bytes. On most CPUs, hardware prefetch alone leaves a stream well short of the memory's bandwidth. That of Zen 4
// reaches it, and software prefetch only disturbs it, so there the distance is 0.
extern const int64_t fetch_distance;

}  // namespace sonnx
