// One scale and zero point for a whole tensor of bytes.
#pragma once

#include <cmath>

#include "runtime/step.hpp"

namespace sonnx {

// Whether `Kernels::quantize` takes it: the scale's inverse and small multiples are normal numbers.
inline bool is_ordinary(Quantization q) {
  return q.scale > 1e-16F && q.scale < 1e16F && std::fabs(q.zero) < 256 && q.zero == std::floor(q.zero);
}

// From the settings NAME_scale and NAME_zero.
inline Quantization quantization_of(const Settings& settings, const std::string& name) {
  const Quantization q{settings.number(name + "_scale", 1), settings.number(name + "_zero")};
  require(is_ordinary(q), "an ordinary scale and zero point");
  return q;
}

// Dense floats.
inline Tensor dequantized(Context& context, const Tensor& bytes, Quantization q) {
  const Tensor x = context.dense(bytes);
  Tensor y = context.allocate(Type::f32, x.shape);
  context.ranges(x.count(), 1, [&](int64_t first, int64_t last, int) {
    context.kernels.dequantize(x.at(first), x.type, last - first, q, y.as<float>() + first);
  });
  return y;
}

}  // namespace sonnx
