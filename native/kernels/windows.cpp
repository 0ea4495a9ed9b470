// Pools, vectorised across channels.
#include "kernels/kernels.hpp"
#include "simd/convert.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

template <Type T, class Combine, class Last>
SONNX_INLINE void pool(const char* const* taps, int64_t tap_count, int64_t first, int64_t channels, float none,
                       Combine combine, Last last, char* to) {
  for (int64_t c = first; c < channels; c += kLanes) {
    F32 result = splat(none);
    for (int64_t t = 0; t < tap_count; ++t)
      result = combine(result, load_some_as<T>(taps[t] + c * size_of(T), channels - c));
    store_some_as<T>(to + c * size_of(T), last(result), channels - c);
  }
}

// Whole vectors of bytes, compared as they are. Returns how many channels that covered.
int64_t max_of_bytes(const char* const* taps, int64_t tap_count, bool is_signed, int64_t channels, char* to) {
  using Bytes = uint8_t __attribute__((vector_size(sizeof(F32))));
  const uint8_t flip = is_signed ? 0x80 : 0;
  int64_t c = 0;
  for (; c + int64_t{sizeof(Bytes)} <= channels; c += sizeof(Bytes)) {
    Bytes largest{};
    for (int64_t t = 0; t < tap_count; ++t) {
      const Bytes x = load<Bytes>(taps[t] + c) ^ flip;
      largest = x > largest ? x : largest;
    }
    store(to + c, largest ^ flip);
  }
  return c;
}

void pool_max(const char* const* taps, int64_t tap_count, Type type, int64_t channels, char* to) {
  const int64_t done = size_of(type) == 1 ? max_of_bytes(taps, tap_count, type == Type::i8, channels, to) : 0;
  with_activation_type(type, [&](auto known) {
    pool<decltype(known)::value>(
        taps, tap_count, done, channels, -__builtin_inff(), [](F32 a, F32 b) { return maximum(a, b); },
        [](F32 x) { return x; }, to);
  });
}

void sum_vectors(const char* const* taps, int64_t tap_count, Type type, int64_t channels, float divisor, char* to) {
  with_type<Type::f32, Type::f16, Type::bf16>(type, [&](auto known) {
    pool<decltype(known)::value>(
        taps, tap_count, 0, channels, 0, [](F32 a, F32 b) { return a + b; }, [divisor](F32 x) { return x / divisor; },
        to);
  });
}

void pool_max_gradient(const char* const* taps, int64_t tap_count, int64_t channels, const float* dy, const float* x,
                       float* dx) {
  for (int64_t c = 0; c < channels; c += kLanes) {
    const auto at = [&](int64_t t) { return reinterpret_cast<const float*>(taps[t]) + c; };
    F32 largest = splat(-__builtin_inff()), left = load_some(dy + c, channels - c);
    for (int64_t t = 0; t < tap_count; ++t) largest = maximum(largest, load_some(at(t), channels - c));
    for (int64_t t = 0; t < tap_count; ++t) {
      const F32 value = load_some(at(t), channels - c);
      const I32 hit = (value == largest) | (value != value);
      float* to = dx + (at(t) - x);
      store_some(to, load_some(to, channels - c) + (hit ? left : F32{}), channels - c);
      left = hit ? F32{} : left;
    }
  }
}

}  // namespace

void add_windows(Kernels& kernels) {
  kernels.pool_max = pool_max;
  kernels.sum_vectors = sum_vectors;
  kernels.pool_max_gradient = pool_max_gradient;
}

}  // namespace sonnx::SONNX_TARGET
