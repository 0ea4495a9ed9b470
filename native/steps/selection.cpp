// Steps that pick elements by their values: ArgMax, ArgMin, TopK and NonZero.
#include <cmath>
#include <numeric>

#include "runtime/step.hpp"

namespace sonnx {
namespace {

// NaN is the largest value, as in NumPy's sorts.
template <class T> bool exceeds(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) return a > b || (std::isnan(a) && !std::isnan(b));
  return a > b;
}

// Calls `body` with dense elements that compare as those of `x` do. Narrow types become floats.
template <class Body> void with_comparable(Context& context, const Tensor& x, const Body& body) {
  if (x.type == Type::i64) return body(context.dense(x), int64_t{});
  if (x.type == Type::i32) return body(context.dense(x), int32_t{});
  if (x.type == Type::f64) return body(context.dense(x), double{});
  body(context.dense_floats(x), float{});
}

// Whether x takes over from the best so far. For ArgMin too, NaN beats every number.
template <bool Largest, class T> bool beats(T x, T best) {
  const bool better = Largest ? x > best : x < best;
  if constexpr (std::is_floating_point_v<T>) return better | (std::isnan(x) > std::isnan(best));
  return better;
}

// Without branches on the data, which a short row would mispredict.
template <bool Largest, class T> int64_t scan_row(const T* row, int64_t length, int64_t start, int64_t step) {
  T best = row[start];
  int64_t place = start;
  for (int64_t at = start, left = length; left > 0; --left, at += step) {
    const T x = row[at];
    if (std::isnan(x)) return at;
    place += (at - place) & -static_cast<int64_t>(Largest ? x > best : x < best);
    best = Largest ? std::max(best, x) : std::min(best, x);
  }
  return place;
}

// Of [outer, length, width], along the middle axis. Of equals the first that is visited wins.
template <bool Largest, class T>
void find_extremes(Context& context, const T* x, int64_t outer, int64_t length, int64_t width, bool from_end,
                   int64_t* y) {
  constexpr int64_t kColumns = 256, kLongRow = 32;
  const int64_t start = from_end ? length - 1 : 0, step = from_end ? -1 : 1, blocks = divide_up(width, kColumns);
  if constexpr (std::is_same_v<T, float>) {
    if (width == 1 && length >= kLongRow) {
      return context.each(outer, length, [&](int64_t r, int) {
        const float* row = x + r * length;
        float best = 0;
        context.kernels.reduce_rows(Largest ? Reduction::max : Reduction::min, row, 1, length, &best);
        int64_t at = start;
        while (row[at] < best || row[at] > best || std::isnan(best) != std::isnan(row[at])) at += step;
        y[r] = at;
      });
    }
  }
  if (width == 1) {
    return context.each(outer, 2 * length,
                        [&](int64_t r, int) { y[r] = scan_row<Largest>(x + r * length, length, start, step); });
  }
  context.each(outer * blocks, length * std::min(width, kColumns), [&](int64_t i, int) {
    const int64_t first = i % blocks * kColumns, columns = std::min(kColumns, width - first);
    const T* matrix = x + i / blocks * length * width + first;
    T best[kColumns];
    int32_t place[kColumns];
    std::copy_n(matrix + start * width, columns, best);
    std::fill_n(place, columns, static_cast<int32_t>(start));
    for (int64_t at = start + step; at >= 0 && at < length; at += step) {
      for (int64_t c = 0; c < columns; ++c) {
        const T value = matrix[at * width + c];
        const bool wins = beats<Largest>(value, best[c]);
        best[c] = wins ? value : best[c];
        place[c] = wins ? static_cast<int32_t>(at) : place[c];
      }
    }
    std::copy_n(place, columns, y + i / blocks * width + first);
  });
}

Step arg_extreme(const Settings& settings) {
  const bool largest = settings.flag("largest"), keep = settings.flag("keepdims"), last = settings.flag("last");
  return [=, given = settings.integer("axis")](Context& context, Values& v) {
    const int axis = v[0].axis(given);
    const int64_t length = v[0].shape[axis];
    require(length > 0 && length <= INT32_MAX, "an axis that is not empty");
    const Dims order = v[0].memory_order();
    const auto inside = static_cast<int>(std::find(order.begin(), order.end(), axis) - order.begin());
    Dims shape = v[0].shape;
    shape[axis] = 1;
    const Tensor y = context.allocate(Type::i64, shape, order);
    with_comparable(context, v[0].permuted(order), [&](const Tensor& x, auto element) {
      using T = decltype(element);
      (largest ? find_extremes<true, T>
               : find_extremes<false, T>)(context, x.as<T>(), x.shape.part(0, inside).product(), length,
                                          x.shape.part(inside + 1, x.rank()).product(), last, y.as<int64_t>());
    });
    v.set(keep ? y : context.reshaped(y, shape.part(0, axis) + shape.part(axis + 1, shape.size())));
  };
}

// The places of the k best of a row, in order. Candidates gather in `order`, and whenever there are twice as many as
// are wanted, the worse half goes. Most elements then meet only one comparison.
template <bool Largest, class T> void select_best(const T* row, int64_t width, int64_t k, int64_t* order) {
  const auto better = [](T a, T b) { return Largest ? exceeds(a, b) : exceeds(b, a); };
  const auto before = [&](int64_t i, int64_t j) {
    return better(row[i], row[j]) || (i < j && !better(row[j], row[i]));
  };
  int64_t count = k;
  std::iota(order, order + k, 0);
  T bar = row[*std::max_element(order, order + k, before)];
  for (int64_t i = k; i < width; ++i) {
    if ((Largest ? row[i] <= bar : row[i] >= bar) || !better(row[i], bar)) continue;
    order[count++] = i;
    if (count < 2 * k) continue;
    std::nth_element(order, order + k - 1, order + count, before);
    bar = row[order[k - 1]];
    count = k;
  }
  std::sort(order, order + count, before);
}

// The k largest or least along an axis, in order, and their indices. Of equals the earlier comes first.
Step top_k(const Settings& settings) {
  return [given = settings.integer("axis", -1), largest = settings.flag("largest")](Context& context, Values& v) {
    require(v[1].count() == 1, "one k");
    require(v[0].type != Type::e8m0 && v[0].type != Type::e5m2, "a type that float32 converts back to");
    const int axis = v[0].axis(given);
    Dims swap = Dims::counting(v[0].rank());
    std::swap(swap[axis], swap[-1]);
    with_comparable(context, v[0].permuted(swap), [&](const Tensor& x, auto element) {
      using T = decltype(element);
      const int64_t width = x.shape[-1], k = v[1].integer(0);
      require(k >= 0 && k <= width, "at least k elements");
      const Dims shape = x.shape.part(0, x.rank() - 1) + Dims{k};
      const Tensor values = context.allocate(x.type, shape), indices = context.allocate(Type::i64, shape);
      const Scratch scratch = context.scratch(4 * k);
      context.each(k ? x.count() / width : 0, 4 * width, [&](int64_t r, int thread) {
        const T* row = x.as<T>() + r * width;
        auto* order = reinterpret_cast<int64_t*>(scratch.of(thread));
        (largest ? select_best<true, T> : select_best<false, T>)(row, width, k, order);
        std::copy_n(order, k, indices.as<int64_t>() + r * k);
        std::transform(order, order + k, values.as<T>() + r * k, [row](int64_t i) { return row[i]; });
      });
      v.set((x.type == v[0].type ? values : context.narrowed(values, v[0].type)).permuted(swap));
      v.set(indices.permuted(swap), 1);
    });
  };
}

// A row of indices for each axis.
Step non_zero(const Settings&) {
  return [](Context& context, Values& v) {
    require(v[0].rank() > 0, "at least one axis");
    with_comparable(context, v[0], [&](const Tensor& x, auto zero) {
      const auto* first = x.as<decltype(zero)>();
      const int64_t total = x.count(), count = total - std::count(first, first + total, zero), width = x.shape[-1];
      const Tensor y = context.allocate(Type::i64, {x.rank(), count});
      int64_t* const last_row = y.as<int64_t>() + (x.rank() - 1) * count;
      for (int64_t row = 0, found = 0; found < count; ++row) {
        const int64_t before = found;
        for (int64_t c = 0; c < width; ++c) {
          if (first[row * width + c] != zero) last_row[found++] = c;
        }
        for (int64_t axis = x.rank() - 2, rest = row; axis >= 0 && found > before; rest /= x.shape[axis--])
          std::fill_n(y.as<int64_t>() + axis * count + before, found - before, rest % x.shape[axis]);
      }
      v.set(y);
    });
  };
}

const StepKind kinds[] = {{"arg_extreme", arg_extreme}, {"top_k", top_k}, {"non_zero", non_zero}};

}  // namespace
}  // namespace sonnx
