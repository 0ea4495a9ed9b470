// Pools, vectorised across channels.
#include "kernels/kernels.hpp"
#include "simd/convert.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

// Several vectors at a time, since each is one chain of operations.
template <Type From, Type To, class Combine, class Last>
SONNX_INLINE void pool(const Pooling& given, float none, Combine combine, Last last) {
  const Pooling p = given;  // a copy, which stores cannot alias
  for (int64_t w = 0; w < p.windows; ++w) {
    for (int64_t c = 0; c < p.channels; c += kPanel) {
      const int count = static_cast<int>(least<int64_t>(kPanel, p.channels - c));
      const int64_t at = w * p.from_step + c * size_of(From);
      with_constant<kVectors>((count + kLanes - 1) / kLanes, [&](auto vectors) __attribute__((always_inline)) {
        constexpr int kUsed = decltype(vectors)::value;
        const auto lanes = [&](int v) { return v + 1 < kUsed ? kLanes : count - v * kLanes; };
        F32 results[kUsed];
        unroll<kUsed>(SONNX_EACH(v) { results[v] = splat(none); });
        for (int64_t t = 0; t < p.tap_count; ++t) {
          unroll<kUsed>(SONNX_EACH(v) {
            results[v] = combine(results[v], load_some_as<From>(p.taps[t] + at + v * kLanes * size_of(From), lanes(v)));
          });
        }
        unroll<kUsed>(SONNX_EACH(v) {
          store_some_as<To>(p.to + w * p.to_step + (c + v * kLanes) * size_of(To), last(results[v]), lanes(v));
        });
      });
    }
  }
}

void max_of_bytes(const Pooling& given) {
  using Bytes = uint8_t __attribute__((vector_size(sizeof(F32))));
  constexpr int kBytes = sizeof(Bytes);
  const Pooling p = given;
  const uint8_t flip = p.type == Type::i8 ? 0x80 : 0;
  for (int64_t w = 0; w < p.windows; ++w) {
    for (int64_t c = 0; c < p.channels; c += kBytes) {
      const int count = static_cast<int>(least<int64_t>(kBytes, p.channels - c));
      Bytes largest{};
      for (int64_t t = 0; t < p.tap_count; ++t) {
        const char* from = p.taps[t] + w * p.from_step + c;
        const Bytes x = (count == kBytes ? load<Bytes>(from) : as<Bytes>(load_short(from, count))) ^ flip;
        largest = x > largest ? x : largest;
      }
      largest ^= flip;
      char* to = p.to + w * p.to_step + c;
      count == kBytes ? store(to, largest) : copy_short(to, &largest, count);
    }
  }
}

void pool_max(const Pooling& p) {
  if (size_of(p.type) == 1) return max_of_bytes(p);
  with_type<Type::f32, Type::f16, Type::bf16>(p.type, [&](auto known) {
    constexpr Type kType = decltype(known)::value;
    pool<kType, kType>(p, -__builtin_inff(), [](F32 a, F32 b) { return maximum(a, b); }, [](F32 x) { return x; });
  });
}

void pool_average(const Pooling& p, Quantization q, float divisor) {
  with_activation_type(p.type, [&](auto known) {
    constexpr Type kType = decltype(known)::value;
    pool<kType, Type::f32>(
        p, 0, [q](F32 sum, F32 x) { return sum + (size_of(kType) == 1 ? (x - q.zero) * q.scale : x); },
        [divisor](F32 x) { return x / divisor; });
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

void add_pools(Kernels& kernels) {
  kernels.pool_max = pool_max;
  kernels.pool_average = pool_average;
  kernels.pool_max_gradient = pool_max_gradient;
}

}  // namespace sonnx::SONNX_TARGET
