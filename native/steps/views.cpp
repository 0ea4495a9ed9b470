// Steps that only give the same memory another shape, and those that describe shapes.
#include "runtime/step.hpp"

namespace sonnx {
namespace {

Step identity(const Settings&) {
  return [](Context&, Values& v) { v.set(v.any(0)); };
}

// The shape that Reshape gives `x`, with 0 and -1 worked out.
Dims target_of(const Tensor& x, const Tensor& target, bool keep_zeros) {
  require(target.rank() == 1, "a shape of rank 1");
  Dims shape = target.integers();
  int open = -1;
  for (int i = 0; i < shape.size(); ++i) {
    if (shape[i] == 0 && !keep_zeros) shape[i] = x.shape[x.axis(i)];
    if (shape[i] != -1 || open >= 0) continue;
    open = i;
    shape[i] = 1;
  }
  if (open >= 0) {
    require(shape.product() > 0, "sizes beside -1 that are positive");
    shape[open] = x.count() / shape.product();
  }
  return shape;
}

Step reshape(const Settings& settings) {
  return [keep_zeros = settings.flag("allowzero")](Context& context, Values& v) {
    v.set(context.reshaped(v[0], target_of(v[0], v[1], keep_zeros)));
  };
}

// A Reshape (inputs 0 and 1) of keys or values for the queries in input 2. Where it merges KV heads with an axis that
// only repeats them, the heads are left as they were, for attention to share.
Step grouped_heads(const Settings& settings) {
  return [keep_zeros = settings.flag("allowzero")](Context& context, Values& v) {
    const Tensor& x = v[0];
    const Dims shape = target_of(x, v[1], keep_zeros);
    require(shape.size() == 4 && v[2].rank() == 4 && shape[1] == v[2].shape[1], "as many heads as the queries have");
    const bool repeats = x.rank() == 5 && x.strides[2] == 0 && x.shape[2] > 0 &&
                         shape == Dims{x.shape[0], x.shape[1] * x.shape[2], x.shape[3], x.shape[4]};
    const Dims kept{0, 1, 3, 4};
    v.set(repeats ? Tensor{x.type, x.shape.in_order(kept), x.strides.in_order(kept), x.data, x.storage}
                  : context.reshaped(x, shape));
  };
}

Step flatten(const Settings& settings) {
  return [given = settings.integer("axis", 1)](Context& context, Values& v) {
    const Tensor& x = v[0];
    const int axis = given == x.rank() ? x.rank() : x.axis(given);
    v.set(context.reshaped(x, {x.shape.part(0, axis).product(), x.shape.part(axis, x.rank()).product()}));
  };
}

// Which of `rank` axes are listed.
Dims marked(const Dims& axes, int rank) {
  Dims marks = Dims::filled(rank, 0);
  for (const int64_t axis : axes)
    require(axis >= -rank && axis < rank && marks[axis]++ == 0, "distinct axes within the rank");
  return marks;
}

Step squeeze(const Settings&) {
  return [](Context& context, Values& v) {
    const Tensor& x = v[0];
    const Dims dropped = marked(v.has(1) ? v[1].integers() : Dims{}, x.rank());
    require(!v.has(1) || v[1].count() > 0, "some axes");
    Dims shape;
    for (int i = 0; i < x.rank(); ++i) {
      require(!dropped[i] || x.shape[i] == 1, "axes of size 1");
      if (v.has(1) ? !dropped[i] : x.shape[i] != 1) shape.push(x.shape[i]);
    }
    v.set(context.reshaped(x, shape));
  };
}

Step unsqueeze(const Settings&) {
  return [](Context& context, Values& v) {
    const Dims axes = v[1].integers();
    Dims shape = marked(axes, v[0].rank() + axes.size());
    const int64_t* own = v[0].shape.begin();
    for (int64_t& size : shape) size = size ? 1 : *own++;
    v.set(context.reshaped(v[0], shape));
  };
}

Step transpose(const Settings& settings) {
  return [order = settings.integers("perm")](Context&, Values& v) {
    Dims reversed = Dims::counting(v[0].rank());
    std::reverse(reversed.begin(), reversed.end());
    v.set(v[0].permuted(order.size() ? order : reversed));
  };
}

Step expand(const Settings&) {
  return [](Context&, Values& v) {
    require(v[1].rank() == 1, "a shape of rank 1");
    const Dims shape = broadcast_shapes(v[0].shape, v[1].integers());
    dense_strides(shape, Dims::counting(shape.size()));  // checks the sizes
    v.set(v[0].broadcast(shape));
  };
}

// A view where only axes of size 1 are repeated.
Step tile(const Settings&) {
  return [](Context& context, Values& v) {
    const Dims repeats = v[1].integers();
    Tensor y = v[0];
    require(v[1].rank() == 1 && repeats.size() == y.rank(), "a number of repeats for each axis");
    for (int i = 0; i < y.rank(); ++i) {
      require(repeats[i] >= 0, "repeats that are not negative");
      if (repeats[i] == 1) continue;
      Dims shape = y.shape;
      shape[i] = times(shape[i], repeats[i]);
      dense_strides(shape, Dims::counting(shape.size()));  // checks the sizes
      if (y.shape[i] == 1) {
        y = y.broadcast(shape);
        continue;
      }
      const auto with_axis = [&](const Dims& dims, int64_t entry) {
        return dims.part(0, i) + Dims{entry} + dims.part(i, dims.size());
      };
      y = context.reshaped({y.type, with_axis(y.shape, repeats[i]), with_axis(y.strides, 0), y.data, y.storage}, shape);
    }
    v.set(y);
  };
}

Step slice(const Settings&) {
  return [](Context&, Values& v) {
    const Dims starts = v[1].integers(), ends = v[2].integers();
    const Dims axes = v.has(3) ? v[3].integers() : Dims::counting(starts.size());
    const Dims steps = v.has(4) ? v[4].integers() : Dims::filled(starts.size(), 1);
    require(ends.size() == starts.size() && axes.size() == starts.size() && steps.size() == starts.size(),
            "as many ends, axes and steps as starts");
    Tensor x = v[0];
    marked(axes, x.rank());
    for (int i = 0; i < axes.size(); ++i) {
      const int64_t size = x.shape[axes[i]], step = std::clamp(steps[i], -kTooLarge, kTooLarge), back = step < 0;
      require(step != 0, "steps that are not 0");
      if (size == 0) continue;
      const int64_t first = std::clamp<int64_t>(starts[i] < 0 ? starts[i] + size : starts[i], 0, size - back);
      const int64_t last = std::clamp(ends[i] < 0 ? ends[i] + size : ends[i], -back, size - back);
      const int64_t span = std::max<int64_t>(back ? first - last : last - first, 0);
      x = x.sliced(x.axis(axes[i]), first, divide_up(span, std::abs(step)), step);
    }
    v.set(x);
  };
}

Step split(const Settings& settings) {
  return [given = settings.integer("axis")](Context& context, Values& v) {
    const int axis = v[0].axis(given);
    const int64_t size = v[0].shape[axis], even = divide_up(size, v.output_count());
    const Tensor sizes = v.has(1) ? context.dense(v[1]) : Tensor{};
    require(!v.has(1) || sizes.shape == Dims{v.output_count()}, "a size for each output");
    int64_t first = 0;
    for (int i = 0; i < v.output_count(); ++i) {
      const int64_t rest = size - first, even_part = i + 1 < v.output_count() ? even : rest;
      const int64_t count = v.has(1) ? sizes.integer(i) : even_part;
      require(count >= 0 && count <= rest, "sizes that add up to the axis");
      v.set(v[0].sliced(axis, first, count), i);
      first += count;
    }
    require(first == size, "sizes that add up to the axis");
  };
}

Step shape(const Settings& settings) {
  return [start = settings.integer("start"), end = settings.integer("end", Dims::kMost)](Context& context, Values& v) {
    const int rank = v[0].rank();
    const auto place = [rank](int64_t i) {
      return static_cast<int>(std::clamp<int64_t>(i < 0 ? i + rank : i, 0, rank));
    };
    const Dims sizes = v[0].shape.part(place(start), place(end));
    const Tensor y = context.allocate(Type::i64, {sizes.size()});
    std::copy(sizes.begin(), sizes.end(), y.as<int64_t>());
    v.set(y);
  };
}

Step size(const Settings&) {
  return [](Context& context, Values& v) {
    const Tensor y = context.allocate(Type::i64, {});
    *y.as<int64_t>() = v[0].count();
    v.set(y);
  };
}

const StepKind kinds[] = {{"identity", identity, Reads::as_view},
                          {"reshape", reshape, Reads::as_view},
                          {"flatten", flatten, Reads::as_view},
                          {"squeeze", squeeze, Reads::as_view},
                          {"unsqueeze", unsqueeze, Reads::as_view},
                          {"transpose", transpose, Reads::as_view},
                          {"expand", expand, Reads::as_view},
                          {"slice", slice, Reads::as_view},
                          {"split", split, Reads::as_view},
                          {"grouped_heads", grouped_heads, Reads::as_view},
                          {"shape", shape, Reads::as_stored},
                          {"size", size, Reads::as_stored},
                          {"tile", tile}};

}  // namespace
}  // namespace sonnx
