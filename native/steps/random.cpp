// Random tensors for nodes that have no seed.
#include <cmath>
#include <random>

#include "runtime/step.hpp"

namespace sonnx {
namespace {

// SplitMix64. Number i of a stream needs none of those before it, so threads can share a tensor.
uint64_t random_bits(uint64_t stream, int64_t i) {
  uint64_t z = stream + static_cast<uint64_t>(i) * 0x9E3779B97F4A7C15U;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9U;
  z = (z ^ z >> 27) * 0x94D049BB133111EBU;
  return z ^ z >> 31;
}

// In [0, 1), from the low 24 bits.
float unit(uint64_t bits) { return static_cast<float>(static_cast<int32_t>(bits & 0xFFFFFF)) * 0x1p-24F; }

// Float32 of the input's shape: "offset" + "scale" * u, for a standard normal u or one that is uniform in [0, 1).
// No result exceeds "highest".
Step random_like(const Settings& settings) {
  const float offset = settings.number("offset"), scale = settings.number("scale", 1);
  const float highest = settings.number("highest", INFINITY);
  return [=, normal = settings.flag("normal")](Context& context, Values& v) {
    constexpr int64_t kRun = 512;
    const Tensor y = context.allocate(Type::f32, v[0].shape);
    std::random_device entropy;  // asked in each call, so that forked processes differ
    const uint64_t stream = uint64_t{entropy()} << 32 | entropy();
    context.each(divide_up(y.count(), kRun), 8 * kRun, [&](int64_t run, int) {
      const int64_t count = std::min(kRun, y.count() - run * kRun);
      float *to = y.as<float>() + run * kRun, angles[kRun];
      for (int64_t i = 0; i < count; ++i) {
        const uint64_t bits = random_bits(stream, run * kRun + i);
        to[i] = normal ? std::sqrt(-2 * std::log(1 - unit(bits))) : unit(bits);  // Box and Muller
        angles[i] = 6.28318531F * unit(bits >> 32);
      }
      if (normal) {
        context.kernels.map(Op::cos, angles, nullptr, nullptr, count, angles);
        context.kernels.map(Op::mul, to, angles, nullptr, count, to);
      }
      for (int64_t i = 0; i < count; ++i) to[i] = std::min(offset + scale * to[i], highest);
    });
    v.set(y);
  };
}

const StepKind kind{"random_like", random_like};

}  // namespace
}  // namespace sonnx
