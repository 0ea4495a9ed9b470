// Steps that work along rows: softmax, norms, rotary embedding, reductions and dynamic quantization.
#include <cmath>

#include "runtime/step.hpp"
#include "runtime/tiling.hpp"
#include "steps/byte_range.hpp"
#include "steps/column_sums.hpp"
#include "steps/moments.hpp"
#include "steps/quantization.hpp"
#include "steps/reduced.hpp"

namespace sonnx {
namespace {

Tensor of_floats(Tensor x) {
  require(is_float(x.type), "float32, float16 or bfloat16");
  return x;
}

Step softmax(const Settings& settings) {
  return [log = settings.flag("log"), given = settings.integer("axis", -1)](Context& context, Values& v) {
    Dims swap = Dims::counting(v[0].rank());
    const int axis = v[0].axis(given);
    std::swap(swap[axis], swap[-1]);
    const Tensor x = context.dense_floats(of_floats(v[0]).permuted(swap)), y = context.allocate(Type::f32, x.shape);
    const int64_t width = x.shape[-1];
    const auto kernel = log ? context.kernels.log_softmax : context.kernels.softmax;
    context.each(width ? x.count() / width : 0, 4 * width,
                 [&](int64_t r, int) { kernel(x.as<float>() + r * width, width, y.as<float>() + r * width); });
    v.set(context.narrowed(y, v[0].type).permuted(swap));
  };
}

// [N, C, ...] whose memory has the channels last, as a convolution leaves it.
bool has_channels_last(const Tensor& x) {
  constexpr int64_t kFewestChannels = 16;
  return x.rank() > 2 && x.count() > 0 && x.shape[1] >= kFewestChannels && x.strides[1] == 1 &&
         x.shape.part(2, x.rank()).product() > 1;
}

// Each channel of each sample by its own moments, without a transposition. The result has the channels last too.
Tensor normalize_instances(Context& context, const Tensor& given, float gain, float epsilon) {
  const Dims order = Dims{0} + Dims::counting(given.rank()).part(2, given.rank()) + Dims{1};
  const Tensor x = context.dense_floats(given.permuted(order));
  Tensor y = context.allocate(Type::f32, given.shape, order);
  const int64_t channels = x.shape[-1], rows = x.count() / x.shape[0] / channels;
  for (int64_t n = 0; n < x.shape[0]; ++n) {
    const Tensor sample = x.sliced(0, n, 1), moments = column_moments(context, sample, sample);
    float *mean = moments.as<float>(), *factor = mean + 2 * channels, *to = y.as<float>() + n * rows * channels;
    for (int64_t c = 0; c < channels; ++c) factor[c] = gain / std::sqrt(factor[c] + epsilon);
    context.each(rows, channels, [&](int64_t r, int) {  // (x - mean) * factor
      context.kernels.map(Op::dequantize, sample.as<float>() + r * channels, factor, mean, channels, to + r * channels);
    });
  }
  return y;
}

// Inputs: x, and optionally a gain and a bias of the shape of the axes from "axis" on.
Step normalize(const Settings& settings) {
  const int64_t given = settings.integer("axis", -1);
  return [=, center = settings.flag("center"), epsilon = settings.number("epsilon")](Context& context, Values& v) {
    const int axis = of_floats(v[0]).axis(given);
    const bool has_one_gain = v.has(1) && v[1].count() == 1 && v[1].rank() <= 1 && !v.has(2);
    if (axis == 2 && center && has_one_gain && has_channels_last(v[0])) {
      const float gain = *context.floats(v[1]).as<float>();
      return v.set(context.narrowed(normalize_instances(context, v[0], gain, epsilon), v[0].type));
    }
    const Tensor x = context.dense_floats(v[0]), y = context.allocate(Type::f32, x.shape);
    const Dims row = x.shape.part(axis, x.rank());
    const auto along_row = [&](int i) {
      if (!v.has(i)) return Tensor{};
      require(v[i].rank() <= x.rank(), "a gain and a bias within the rank");
      return context.dense_floats(v[i].broadcast(Dims::filled(axis, 1) + row));
    };
    const Tensor gain = along_row(1), bias = along_row(2);
    const int64_t width = row.product();
    context.each(width ? x.count() / width : 0, 2 * width, [&](int64_t r, int) {
      context.kernels.normalize(x.as<float>() + r * width, width, center, epsilon, gain.as<float>(), bias.as<float>(),
                                y.as<float>() + r * width);
    });
    v.set(context.narrowed(y, v[0].type));
  };
}

// Rotary embedding of the first "width" channels, or of all if that is 0. Inputs: x, cos and sin. See `Rotation`.
Step rotate(const Settings& settings) {
  const bool interleaved = settings.flag("interleaved"), by_channel = settings.flag("by_channel");
  return [=, given = settings.integer("width")](Context& context, Values& v) {
    const Type type = of_floats(v[0]).type;
    Tensor operands[] = {context.float_rows(v[0]), context.float_rows(v[1]), context.float_rows(v[2])};
    auto& [x, cos, sin] = operands;
    const int64_t size = x.shape[-1], width = given ? given : size;
    require(width > 0 && width <= size && width % 2 == 0, "an even number of channels to rotate");
    require(cos.shape[-1] == (by_channel ? width : width / 2) && sin.shape[-1] == cos.shape[-1],
            "tables as wide as what is rotated");
    Dims rows;
    for (const Tensor& operand : operands) rows = broadcast_shapes(rows, operand.shape.part(0, operand.rank() - 1));
    for (Tensor& operand : operands) operand = operand.broadcast(rows + Dims{operand.shape[-1]});
    const Tensor y = context.allocate(Type::f32, x.shape);
    const Rotation rotation{width / 2, interleaved, by_channel, type};
    const Tiling tiling(rows, Dims::counting(rows.size()), {&x.strides, &cos.strides, &sin.strides, &y.strides}, 32);
    context.each(tiling.count(), tiling.part_size() * 2 * size, [&](int64_t i, int) {
      tiling.each(i, [&](auto at) {
        const auto row = [&](int operand) { return operands[operand].template as<float>() + at(operand); };
        float* to = y.as<float>() + at(3);
        context.kernels.rotate(rotation, row(0), row(1), row(2), to);
        std::copy(row(0) + width, row(0) + size, to + width);
      });
    });
    v.set(context.narrowed(y, type));
  };
}

Reduction reduction_named(const std::string& name) {
  constexpr Reduction kKinds[] = {Reduction::sum, Reduction::sum, Reduction::max, Reduction::min, Reduction::absmax};
  return kKinds[named(name, {"sum", "mean", "max", "min", "absmax"})];
}

// Over "axes", or over all axes from "first_axis" on. With "input_scale" and "input_zero" it reads bytes, and gives
// float32.
Step reduce(const Settings& settings) {
  const Reduction kind = reduction_named(settings.text("kind"));
  const bool mean = settings.text("kind") == "mean", keep = settings.integer("keepdims", 1) != 0;
  const bool of_bytes = settings.has("input_scale");
  const Quantization q = quantization_of(settings, "input");
  return [=, axes = settings.integers("axes"), from = settings.integer("first_axis")](Context& context, Values& v) {
    const Tensor& given = v[0];
    require(of_bytes ? is_byte(given.type) : is_float(given.type), "floats, or bytes with a scale");
    const Reduced split(given, axes, from, keep);
    const Dims &kept = split.kept, &reduced = split.reduced;
    const Tensor x = given.permuted(kept + reduced), y = context.allocate(Type::f32, split.shape);
    const int64_t count = split.count;
    const float divisor = mean ? static_cast<float>(count) : 1;
    if (kind == Reduction::sum && !x.is_dense() && kept.size() && reduced.size() && x.strides[kept.size() - 1] == 1) {
      sum_columns(context, x, q, reduced.size(), divisor, y);
    } else {
      const Tensor rows = of_bytes ? dequantized(context, x, q) : context.dense_floats(x);
      context.ranges(y.count(), count, [&](int64_t first, int64_t last, int) {
        context.kernels.reduce_rows(kind, rows.as<float>() + first * count, last - first, count, y.as<float>() + first);
        for (int64_t i = first; i < last; ++i) y.as<float>()[i] /= divisor;
      });
    }
    v.set(of_bytes ? y : context.narrowed(y, given.type));
  };
}

// The uint8 scale and zero point that cover a tensor and 0.
Step byte_range(const Settings&) {
  return [](Context& context, Values& v) {
    const Tensor x = context.dense(v[0].permuted(v[0].memory_order()));
    require(x.type == Type::f32, "float32");
    const ByteRange range = byte_range_of(min_max_of(context, x));
    require(range.is_usable(), "values that are finite and not tiny");
    const Tensor scale = context.allocate(Type::f32, {}), zero = context.allocate(Type::u8, {});
    *scale.as<float>() = range.scale;
    *zero.as<uint8_t>() = range.zero;
    v.set(scale, 0);
    v.set(zero, 1);
  };
}

const StepKind kinds[] = {
    {"softmax", softmax}, {"normalize", normalize}, {"rotate", rotate}, {"reduce", reduce}, {"byte_range", byte_range}};

}  // namespace
}  // namespace sonnx
