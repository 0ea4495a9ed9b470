// What instance and batch normalization need to know of each channel, in one pass over the memory.
#include "steps/moments.hpp"

#include "runtime/step.hpp"

namespace sonnx {

Tensor column_moments(Context& context, const Tensor& x, const Tensor& z) {
  constexpr int64_t kChunkFloats = 16384, kFewestRows = 64;
  const int64_t channels = x.shape[-1], rows = x.count() / channels;
  const int64_t height = std::max(kChunkFloats / channels, kFewestRows), chunks = divide_up(rows, height);
  const auto rows_of = [&](int64_t chunk) { return std::min(height, rows - chunk * height); };
  const Tensor parts = context.allocate(Type::f32, {chunks, 4, channels});
  context.each(chunks, 4 * height * channels, [&](int64_t chunk, int) {
    const int64_t first = chunk * height * channels;
    context.kernels.column_moments(x.as<float>() + first, z.as<float>() + first, rows_of(chunk), channels,
                                   parts.as<float>() + chunk * 4 * channels);
  });

  // Each chunk was centred on its own means, so that a large mean costs the variance no digits.
  Tensor y = context.allocate(Type::f32, {4, channels});
  context.each(channels, 16 * chunks, [&](int64_t c, int) {
    const auto entry = [&](int64_t chunk, int i) -> double {
      return parts.as<float>()[(chunk * 4 + i) * channels + c];
    };
    const auto share = [&](int64_t chunk) { return static_cast<double>(rows_of(chunk)) / static_cast<double>(rows); };
    double total[4] = {};
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      for (const int i : {0, 1}) total[i] += share(chunk) * entry(chunk, i);
    }
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const double offset = entry(chunk, 0) - total[0];
      for (const int i : {0, 1})
        total[2 + i] += share(chunk) * (entry(chunk, 2 + i) + offset * (entry(chunk, i) - total[i]));
    }
    for (int i = 0; i < 4; ++i) y.as<float>()[i * channels + c] = static_cast<float>(total[i]);
  });
  return y;
}

namespace {

Step moments(const Settings&) {
  return [](Context& context, Values& v) {
    require(v[0].type == Type::f32 && v[1].type == Type::f32, "float32");
    require(v[0].shape == v[1].shape && v[0].rank() > 0 && v[0].count() > 0, "two tensors of one shape");
    v.set(column_moments(context, context.dense(v[0]), context.dense(v[1])));
  };
}

const StepKind kind{"moments", moments};

}  // namespace
}  // namespace sonnx
