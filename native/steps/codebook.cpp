// 4-bit codes into a table, dequantized whole. It is for weights whose blocks do not suit the GEMM.
#include <array>

#include "runtime/step.hpp"

namespace sonnx {
namespace {

// Inputs are bytes, with the first code in the high half, and a scale for each "block" of the flattened "shape".
Step dequantize_codebook(const Settings& settings) {
  const Tensor given = settings.context.dense_floats(settings.tensor("codebook"));
  const int64_t block = settings.integer("block");
  std::array<float, 16> codebook{};
  require(given.count() == 16 && block > 0 && block < kTooLarge, "16 values, and a positive block");
  std::copy_n(given.as<float>(), codebook.size(), codebook.begin());
  const Dims shape = settings.integers("shape");
  require(shape.size() == 2 && shape[0] > 0 && shape[1] > 0, "a matrix that is not empty");
  return [codebook, block, shape, count = times(shape[0], shape[1])](Context& context, Values& v) {
    const Tensor pairs = context.dense(v[0]), scales = context.dense(v[1]);
    require(pairs.type == Type::u8 && pairs.count() == divide_up(count, 2), "a byte for two codes");
    require(scales.type == Type::f32 && scales.count() == divide_up(count, block), "a float32 for each block");
    const Tensor y = context.allocate(Type::f32, shape);
    context.each(scales.count(), 2 * block, [&](int64_t b, int) {
      const float scale = scales.as<float>()[b];
      for (int64_t i = b * block, end = std::min(i + block, count); i < end; ++i)
        y.as<float>()[i] = codebook[pairs.as<uint8_t>()[i / 2] >> (i % 2 ? 0 : 4) & 15] * scale;
    });
    v.set(y);
  };
}

const StepKind kind{"dequantize_codebook", dequantize_codebook};

}  // namespace
}  // namespace sonnx
