// Pad. The input is copied into the middle of the result, and the borders are filled axis by axis, from views.
#include "steps/choice.hpp"

namespace sonnx {
namespace {

enum class Mode : uint8_t { constant, edge, reflect, wrap };

// Along `axis`, y holds `size` entries from `first` on. This fills all after them.
void fill_after(Context& context, Mode mode, const Tensor& value, const Tensor& y, int axis, int64_t first,
                int64_t size) {
  for (int64_t at = first + size, count = 0; at < y.shape[axis]; at += count) {
    count = y.shape[axis] - at;
    Tensor from = value;
    if (mode == Mode::edge || (mode != Mode::constant && size == 1)) {
      from = y.sliced(axis, at - 1, 1);
    } else if (mode == Mode::reflect) {
      from = y.sliced(axis, at - 2, count = std::min(count, size - 1), -1);
    } else if (mode == Mode::wrap) {
      from = y.sliced(axis, at - size, count = std::min(count, size));
    }
    const Tensor to = y.sliced(axis, at, count);
    context.copy(from.broadcast(to.shape), to);
  }
}

// Inputs: x, the pads, the constant, and optionally the axes. A negative pad crops.
Step pad(const Settings& settings) {
  return [mode = one_of<Mode>(settings, "mode", {"constant", "edge", "reflect", "wrap"})](Context& context, Values& v) {
    Tensor x = v[0];
    const Tensor pads = context.dense(v[1]);
    const Dims axes = v.has(3) ? v[3].integers() : Dims::counting(x.rank());
    require(pads.shape == Dims{int64_t{2} * axes.size()} && v[2].count() == 1 && v[2].type == x.type,
            "two pads for each axis, and one value");
    Dims shape = x.shape, before = Dims::filled(x.rank(), 0), seen = before;
    for (int i = 0; i < axes.size(); ++i) {
      const int axis = x.axis(axes[i]);
      const int64_t front = times(pads.integer(i), 1), back = times(pads.integer(axes.size() + i), 1);
      const int64_t kept = x.shape[axis] + std::min<int64_t>(front, 0) + std::min<int64_t>(back, 0);
      require(seen[axis]++ == 0, "distinct axes");
      shape[axis] += front + back;
      require(kept > 0 || (kept == 0 && (mode == Mode::constant || shape[axis] == 0)), "something left to pad");
      before[axis] = std::max<int64_t>(front, 0);
      x = x.sliced(axis, before[axis] - front, kept);
    }
    if (shape == x.shape) return v.set(x);
    const Tensor y = context.allocate(x.type, shape, x.memory_order()), value = context.reshaped(v[2], {});
    if (y.count() == 0) return v.set(y);
    // All of y along the axes before `from`, and the input's place along the others.
    const auto middle = [&](int from) {
      Tensor part = y;
      for (int i = from; i < x.rank(); ++i) part = part.sliced(i, before[i], x.shape[i]);
      return part;
    };
    context.copy(x, middle(0));
    for (int axis = 0; axis < x.rank(); ++axis) {
      const int64_t size = x.shape[axis], whole = shape[axis];
      if (size == whole) continue;
      const Tensor part = middle(axis + 1);
      fill_after(context, mode, value, part, axis, before[axis], size);
      fill_after(context, mode, value, part.sliced(axis, whole - 1, whole, -1), axis, whole - before[axis] - size,
                 size);
    }
    v.set(y);
  };
}

const StepKind kind{"pad", pad};

}  // namespace
}  // namespace sonnx
