// Steps that work along rows: softmax, norms, rotary embedding, reductions and dynamic quantization.
#include <cmath>

#include "runtime/step.hpp"
#include "runtime/tiling.hpp"
#include "steps/min_max.hpp"

namespace sonnx {
namespace {

Tensor of_floats(Tensor x) {
  require(is_float(x.type), "float32, float16 or bfloat16");
  return x;
}

Step softmax(const Settings& settings) {
  return [given = settings.integer("axis", -1)](Context& context, Values& v) {
    Dims swap = Dims::counting(v[0].rank());
    const int axis = v[0].axis(given);
    std::swap(swap[axis], swap[-1]);
    const Tensor x = context.dense_floats(of_floats(v[0]).permuted(swap)), y = context.allocate(Type::f32, x.shape);
    const int64_t width = x.shape[-1];
    context.each(width ? x.count() / width : 0, 4 * width, [&](int64_t r, int) {
      context.kernels.softmax(x.as<float>() + r * width, width, {1, nullptr, Type::f32, 0}, y.as<float>() + r * width);
    });
    v.set(context.narrowed(y, v[0].type).permuted(swap));
  };
}

// Inputs: x, and optionally a gain and a bias of the shape of the axes from "axis" on.
Step normalize(const Settings& settings) {
  const int64_t given = settings.integer("axis", -1);
  return
      [=, center = settings.integer("center") != 0, epsilon = settings.number("epsilon")](Context& context, Values& v) {
        const Tensor x = context.dense_floats(of_floats(v[0])), y = context.allocate(Type::f32, x.shape);
        const int axis = x.axis(given);
        const Dims row = x.shape.part(axis, x.rank());
        const auto along_row = [&](int i) {
          if (!v.has(i)) return Tensor{};
          require(v[i].rank() <= x.rank(), "a gain and a bias within the rank");
          return context.dense_floats(v[i].broadcast(Dims::filled(axis, 1) + row));
        };
        const Tensor gain = along_row(1), bias = along_row(2);
        const int64_t width = row.product();
        context.each(width ? x.count() / width : 0, 2 * width, [&](int64_t r, int) {
          context.kernels.normalize(x.as<float>() + r * width, width, center, epsilon, gain.as<float>(),
                                    bias.as<float>(), y.as<float>() + r * width);
        });
        v.set(context.narrowed(y, v[0].type));
      };
}

// x * cos + concat(-second half of x, first half of x) * sin.
Step rotate(const Settings& settings) {
  return [half = settings.integer("half")](Context& context, Values& v) {
    const Type type = of_floats(v[0]).type;
    const Dims shape = broadcast_shapes(v[0].shape, broadcast_shapes(v[1].shape, v[2].shape));
    const auto operand = [&](int i) {
      require(v[i].rank() > 0 && v[i].shape[-1] == times(half, 2), "rows of two halves");
      return context.float_rows(v[i]).broadcast(shape);
    };
    const Tensor x = operand(0), cos = operand(1), sin = operand(2), y = context.allocate(Type::f32, shape);
    const Dims rows = shape.part(0, shape.size() - 1);
    const Tiling tiling(rows, Dims::counting(rows.size()), {&x.strides, &cos.strides, &sin.strides, &y.strides}, 32);
    context.each(tiling.count(), tiling.part_size() * 4 * half, [&](int64_t i, int) {
      tiling.each(i, [&](auto at) {
        context.kernels.rotate(x.as<float>() + at(0), cos.as<float>() + at(1), sin.as<float>() + at(2), half, type,
                               y.as<float>() + at(3));
      });
    });
    v.set(context.narrowed(y, type));
  };
}

Reduction reduction_named(const std::string& name) {
  if (name == "sum" || name == "mean") return Reduction::sum;
  require(name == "max" || name == "min" || name == "peak", "sum, mean, max, min or peak");
  if (name == "peak") return Reduction::absmax;
  return name == "max" ? Reduction::max : Reduction::min;
}

// Where the kept last axis is the contiguous one, as in a global pool over channels last. `x` has it before
// the `reduced` axes.
void sum_columns(Context& context, const Tensor& x, int reduced, float divisor, const Tensor& y) {
  const int last = x.rank() - reduced - 1;
  const Dims outer = x.shape.part(0, last), inner = x.shape.part(last + 1, x.rank());
  const int64_t count = inner.product(), width = x.shape[last];
  std::vector<int64_t> offsets(count);
  for (int64_t i = 0; i < count; ++i) offsets[i] = offset_of(i, inner, x.strides.part(last + 1, x.rank()));
  std::vector<const char*> taps(context.pool.size() * count);
  context.each(outer.product(), count * width, [&](int64_t o, int thread) {
    const char** own = taps.data() + thread * count;
    for (int64_t i = 0, first = offset_of(o, outer, x.strides); i < count; ++i) own[i] = x.at(first + offsets[i]);
    context.kernels.sum_vectors(own, count, Type::f32, width, divisor, y.at(o * width));
  });
}

// Over "axes", or over all axes from "first_axis" on.
Step reduce(const Settings& settings) {
  const Reduction kind = reduction_named(settings.text("kind"));
  const bool mean = settings.text("kind") == "mean", keep = settings.integer("keepdims", 1) != 0;
  return [=, axes = settings.integers("axes"), from = settings.integer("first_axis")](Context& context, Values& v) {
    constexpr int64_t kLongestChain = 16384;  // one running sum of more would lose accuracy
    const Tensor given = of_floats(v[0]);
    Dims marks = Dims::filled(given.rank(), 0), kept, reduced, shape;
    for (const int64_t axis : axes) require(marks[given.axis(axis)]++ == 0, "distinct axes");
    for (int i = 0; i < given.rank(); ++i) {
      const bool goes = axes.size() ? marks[i] != 0 : i >= from;
      (goes ? reduced : kept).push(i);
      if (keep || !goes) shape.push(goes ? 1 : given.shape[i]);
    }
    const Tensor x = context.floats(given).permuted(kept + reduced), y = context.allocate(Type::f32, shape);
    const int64_t count = given.shape.in_order(reduced).product();
    const float divisor = mean ? static_cast<float>(count) : 1;
    require(count > 0, "something to reduce");
    if (kind == Reduction::sum && !x.is_dense() && kept.size() && x.strides[kept.size() - 1] == 1 &&
        count <= kLongestChain) {
      sum_columns(context, x, reduced.size(), divisor, y);
    } else {
      const Tensor rows = context.dense(x);
      context.ranges(y.count(), count, [&](int64_t first, int64_t last, int) {
        context.kernels.reduce_rows(kind, rows.as<float>() + first * count, last - first, count, y.as<float>() + first);
        for (int64_t i = first; i < last; ++i) y.as<float>()[i] /= divisor;
      });
    }
    v.set(context.narrowed(y, given.type));
  };
}

// The uint8 scale and zero point that cover a tensor and 0.
Step byte_range(const Settings&) {
  return [](Context& context, Values& v) {
    const Tensor x = context.dense(v[0].permuted(v[0].memory_order()));
    require(x.type == Type::f32, "float32");
    const auto [least, greatest] = min_max_of(context, x);
    const Tensor scale = context.allocate(Type::f32, {}), zero = context.allocate(Type::u8, {});
    const float low = std::min(least, 0.0F), step = *scale.as<float>() = (std::max(greatest, 0.0F) - low) / 255;
    require(std::isnormal(step), "values that are finite and not all 0");
    *zero.as<uint8_t>() = static_cast<uint8_t>(std::nearbyint(std::min(-low / step, 255.0F)));
    v.set(scale, 0);
    v.set(zero, 1);
  };
}

const StepKind kinds[] = {
    {"softmax", softmax}, {"normalize", normalize}, {"rotate", rotate}, {"reduce", reduce}, {"byte_range", byte_range}};

}  // namespace
}  // namespace sonnx
