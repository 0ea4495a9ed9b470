// Running sums along an axis.
#include "runtime/step.hpp"

namespace sonnx {
namespace {

// `x` is dense and not empty. Terms are added one by one, as in the definition, so floats get the same bits.
template <class T> Tensor running_sums(Context& context, const Tensor& x, int axis, bool exclusive, bool reverse) {
  constexpr int64_t kColumns = 1024;
  const Tensor y = context.allocate(x.type, x.shape);
  const int64_t length = x.shape[axis], width = x.shape.part(axis + 1, x.rank()).product();
  const int64_t blocks = divide_up(width, kColumns), step = reverse ? -width : width, lag = exclusive ? step : 0;
  const T* from = x.as<T>();
  T* to = y.as<T>();
  context.each(x.count() / (length * width) * blocks, length * std::min(width, kColumns), [&](int64_t i, int) {
    const int64_t column = i % blocks * kColumns, columns = std::min(kColumns, width - column);
    int64_t row = (i / blocks * length + (reverse ? length - 1 : 0)) * width + column;
    for (int64_t c = row; c < row + columns; ++c) to[c] = exclusive ? T{} : from[c];
    if (width == 1) {  // a lone sum stays in a register
      T sum = to[row];
      for (int64_t k = 1; k < length; ++k) to[row + k * step] = sum += from[row + k * step - lag];
      return;
    }
    for (int64_t k = 1; k < length; ++k) {
      row += step;
      for (int64_t c = row; c < row + columns; ++c) to[c] = to[c - step] + from[c - lag];
    }
  });
  return y;
}

// Inputs: x and the axis.
Step cumulative_sum(const Settings& settings) {
  return [exclusive = settings.flag("exclusive"), reverse = settings.flag("reverse")](Context& context, Values& v) {
    const Type type = v[0].type;
    require(is_float(type) || type == Type::i32 || type == Type::i64, "floats, int32 or int64");
    require(v[1].count() == 1, "one axis");
    const int axis = v[0].axis(v[1].integer(0));
    if (v[0].count() == 0) return v.set(context.allocate(type, v[0].shape));
    if (is_float(type)) {
      v.set(context.narrowed(running_sums<float>(context, context.dense_floats(v[0]), axis, exclusive, reverse), type));
    } else {
      // Unsigned, so that an overflow wraps as NumPy's does.
      const auto sums = type == Type::i32 ? running_sums<uint32_t> : running_sums<uint64_t>;
      v.set(sums(context, context.dense(v[0]), axis, exclusive, reverse));
    }
  };
}

const StepKind kind{"cumulative_sum", cumulative_sum};

}  // namespace
}  // namespace sonnx
