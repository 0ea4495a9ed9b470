// Steps that read or write by tensors of indices, and Trilu. Exporters build masks and caches with them.
#include <cmath>
#include <cstring>

#include "steps/choice.hpp"

namespace sonnx {
namespace {

// For each tuple along the last axis of `given`, the offset of the slice that it names in a dense `x`. Their first
// `batch` axes go together.
std::vector<int64_t> slice_offsets(Context& context, const Tensor& x, const Tensor& given, int batch) {
  require(given.rank() > batch && given.shape[-1] > 0 && given.shape[-1] <= x.rank() - batch &&
              given.shape.part(0, batch) == x.shape.part(0, batch),
          "tuples of indices that fit the data");
  const Tensor indices = context.dense(given);
  const Dims strides = dense_strides(x.shape, Dims::counting(x.rank()));
  const int64_t length = indices.shape[-1], each = indices.shape.part(batch, indices.rank() - 1).product();
  std::vector<int64_t> offsets(indices.count() / length);
  for (int64_t i = 0; i < static_cast<int64_t>(offsets.size()); ++i) {
    offsets[i] = batch ? i / each * strides[batch - 1] : 0;
    for (int64_t j = 0; j < length; ++j)
      offsets[i] += checked_index(indices.integer(i * length + j), x.shape[batch + j]) * strides[batch + j];
  }
  return offsets;
}

Dims slice_shape(const Tensor& x, const Tensor& indices, int batch) {
  return x.shape.part(batch + static_cast<int>(indices.shape[-1]), x.rank());
}

Step gather_nd(const Settings& settings) {
  const int64_t given = settings.integer("batch_dims");
  require(given >= 0 && given < Dims::kMost, "a number of batch axes");
  return [batch = static_cast<int>(given)](Context& context, Values& v) {
    const Tensor x = context.dense(v[0]);
    const std::vector<int64_t> offsets = slice_offsets(context, x, v[1], batch);
    const Dims slice = slice_shape(x, v[1], batch);
    const Tensor y = context.allocate(x.type, v[1].shape.part(0, v[1].rank() - 1) + slice);
    const int64_t bytes = slice.product() * size_of(x.type);
    context.each(bytes ? static_cast<int64_t>(offsets.size()) : 0, bytes + 8,
                 [&](int64_t i, int) { std::memcpy(y.data + i * bytes, x.at(offsets[i]), bytes); });
    v.set(y);
  };
}

// Calls `body` with a constant of as many bytes as an element has.
template <class Body> void with_size(Type type, const Body& body) {
  switch (size_of(type)) {
    case 1: return body(uint8_t{});
    case 2: return body(uint16_t{});
    case 4: return body(uint32_t{});
    default: return body(uint64_t{});
  }
}

// How updates meet what is there. They are taken in order, so of those that replace one element the last stays.
enum class Combine : uint8_t { none, add, mul, max, min };

template <class T> T combined(Combine how, T old, T update) {
  // Integers wrap, as NumPy's do.
  using Sum = typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>, std::common_type<T>>::type;
  if (how == Combine::add) return static_cast<T>(static_cast<Sum>(old) + static_cast<Sum>(update));
  if (how == Combine::mul) return static_cast<T>(static_cast<Sum>(old) * static_cast<Sum>(update));
  if (std::isnan(update)) return update;
  return how == Combine::max ? std::max(old, update) : std::min(old, update);
}

// Inputs: x, the indices and the updates. `scatter` walks them, and calls `write(to, from, count)` for each place.
template <class Scatter> Step scattering(const Settings& settings, Scatter scatter) {
  const auto how = one_of<Combine>(settings, "reduction", {"none", "add", "mul", "max", "min"});
  return [=](Context& context, Values& v) {
    require(v[2].type == v[0].type, "updates of the data's type");
    const bool widens = how != Combine::none && is_float(v[0].type);
    const Tensor y = context.copied(widens ? context.floats(v[0]) : v[0]);
    const Tensor updates = widens ? context.dense_floats(v[2]) : context.dense(v[2]), indices = context.dense(v[1]);
    const auto reduce = [&](auto element) {
      using T = decltype(element);
      scatter(context, y, indices, updates, [how](char* to, const char* from, int64_t count) {
        auto* target = reinterpret_cast<T*>(to);
        for (int64_t i = 0; i < count; ++i) target[i] = combined(how, target[i], reinterpret_cast<const T*>(from)[i]);
      });
    };
    if (how == Combine::none) {
      with_size(y.type, [&](auto word) {
        scatter(context, y, indices, updates,
                [](char* to, const char* from, int64_t count) { std::memcpy(to, from, count * sizeof word); });
      });
    } else if (y.type == Type::f32) {
      reduce(float{});
    } else {
      require(y.type == Type::i32 || y.type == Type::i64, "floats, int32 or int64 for a reduction");
      y.type == Type::i32 ? reduce(int32_t{}) : reduce(int64_t{});
    }
    v.set(widens ? context.narrowed(y, v[0].type) : y);
  };
}

Step scatter_nd(const Settings& settings) {
  return scattering(settings, [](Context& context, const Tensor& y, const Tensor& indices, const Tensor& updates,
                                 auto write) {
    const std::vector<int64_t> offsets = slice_offsets(context, y, indices, 0);
    const Dims slice = slice_shape(y, indices, 0);
    require(updates.shape == indices.shape.part(0, indices.rank() - 1) + slice, "an update for each tuple of indices");
    const int64_t count = slice.product();
    for (int64_t i = 0; count && i < static_cast<int64_t>(offsets.size()); ++i)
      write(y.at(offsets[i]), updates.at(i * count), count);
  });
}

// The elements of `x` that dense indices name along an axis.
class Elements {
 public:
  Elements(const Tensor& x, const Tensor& indices, int axis)
      : x_(x), indices_(indices), axis_(axis), strides_(x.strides) {
    require(indices.rank() == x.rank(), "indices of the data's rank");
    require(indices.type == Type::i64 || indices.type == Type::i32, "indices of int32 or int64");
    for (int i = 0; i < x.rank(); ++i) require(i == axis || indices.shape[i] <= x.shape[i], "indices within the data");
    strides_[axis] = 0;
  }

  int64_t width() const { return indices_.shape[-1]; }
  int64_t rows() const { return width() ? indices_.count() / width() : 0; }

  // Calls `visit(i, offset)` for each entry i of a row of indices. False if one is out of range.
  template <class Visit> bool each_in_row(int64_t row, Visit visit) const {
    const int64_t first = row * width(), end = first + width(), size = x_.shape[axis_], stride = x_.strides[axis_],
                  step = strides_[-1];
    const auto walk = [&](const auto* indices) {
      for (int64_t i = first, offset = offset_of(first, indices_.shape, strides_); i < end; ++i, offset += step) {
        const int64_t index = indices[i];
        if (index < -size || index >= size) return false;
        visit(i, offset + (index < 0 ? index + size : index) * stride);
      }
      return true;
    };
    return indices_.type == Type::i64 ? walk(indices_.as<int64_t>()) : walk(indices_.as<int32_t>());
  }

 private:
  const Tensor &x_, &indices_;
  int axis_;
  Dims strides_;
};

Step gather_elements(const Settings& settings) {
  return [axis = settings.integer("axis")](Context& context, Values& v) {
    const Tensor &x = v[0], indices = context.dense(v[1]), y = context.allocate(x.type, indices.shape);
    const Elements elements(x, indices, x.axis(axis));
    std::atomic<bool> inside = true;
    with_size(x.type, [&](auto word) {
      using Word = decltype(word);
      const auto copy = [from = x.as<Word>(), to = y.as<Word>()](int64_t i, int64_t offset) { to[i] = from[offset]; };
      context.each(elements.rows(), 4 * elements.width() + 16, [&](int64_t row, int) {
        if (!elements.each_in_row(row, copy)) inside = false;
      });
    });
    require(inside, "indices within the axis");
    v.set(y);
  };
}

Step scatter_elements(const Settings& settings) {
  return scattering(settings, [axis = settings.integer("axis")](Context&, const Tensor& y, const Tensor& indices,
                                                                const Tensor& updates, auto write) {
    require(updates.shape == indices.shape, "an update for each index");
    const Elements elements(y, indices, y.axis(axis));
    const int64_t size = size_of(y.type), rows = elements.rows();
    for (int64_t row = 0; row < rows; ++row) {
      require(elements.each_in_row(
                  row, [&](int64_t i, int64_t offset) { write(y.data + offset * size, updates.data + i * size, 1); }),
              "indices within the axis");
    }
  });
}

// Inputs: the indices, the depth, and the values for off and on. An index that is out of range turns nothing on.
Step one_hot(const Settings& settings) {
  return [given = settings.integer("axis", -1)](Context& context, Values& v) {
    require(v[1].count() == 1 && v[2].shape == Dims{2}, "one depth and two values");
    const Tensor indices = context.dense(v[0]), &values = v[2];
    const int rank = indices.rank(), axis = static_cast<int>(checked_index(given, rank + 1));
    const int64_t depth = v[1].integer(0);
    require(depth > 0, "a positive depth");
    const Dims after = indices.shape.part(axis, rank);
    const Tensor y = context.allocate(values.type, indices.shape.part(0, axis) + Dims{depth} + after);
    context.copy(context.reshaped(values.sliced(0, 0, 1), {}).broadcast(y.shape), y);
    for (int64_t i = 0, count = indices.count(), inner = after.product(); i < count; ++i) {
      const int64_t index = indices.integer(i), place = index < 0 ? index + depth : index;
      if (place >= 0 && place < depth)
        std::memcpy(y.at((i / inner * depth + place) * inner + i % inner), values.at(values.strides[0]),
                    size_of(y.type));
    }
    v.set(y);
  };
}

// Inputs: x, and the length of each sequence. Time and batch are the first two axes.
Step reverse_sequence(const Settings& settings) {
  return [time = static_cast<int>(!settings.flag("time_first"))](Context& context, Values& v) {
    const Tensor &x = v[0], lengths = context.dense(v[1]), y = context.allocate(x.type, x.shape);
    require(x.rank() >= 2 && lengths.shape == Dims{x.shape[1 - time]}, "a length for each sequence");
    for (int64_t b = 0; b < lengths.count(); ++b) {
      const int64_t length = lengths.integer(b);
      require(length >= 0 && length <= x.shape[time], "lengths within the input");
      const int64_t rest = x.shape[time] - length;
      const Tensor from = x.sliced(1 - time, b, 1), to = y.sliced(1 - time, b, 1);
      context.copy(from.sliced(time, length - 1, length, -1), to.sliced(time, 0, length));
      context.copy(from.sliced(time, length, rest), to.sliced(time, length, rest));
    }
    v.set(y);
  };
}

// Inputs: a cache, the update, and optionally where it starts along "axis" for each entry of the first axis.
Step tensor_scatter(const Settings& settings) {
  return [given = settings.integer("axis"), circular = settings.flag("circular")](Context& context, Values& v) {
    const int axis = v[0].axis(given);
    const Tensor y = context.copied(v[0]), starts = v.has(2) ? context.dense(v[2]) : Tensor{};
    require(axis > 0 && v[1].rank() == y.rank() && v[1].shape[0] == y.shape[0], "an update of the cache's shape");
    require(!v.has(2) || starts.shape == Dims{y.shape[0]}, "a start for each sequence");
    const int64_t length = y.shape[axis], count = v[1].shape[axis];
    require(count <= length && length > 0, "an update that fits the cache");
    for (int64_t b = 0; b < y.shape[0]; ++b) {
      const int64_t index = v.has(2) ? starts.integer(b) : 0, start = index % length;
      require(index >= 0 && (circular || index <= length - count), "an update that fits the cache");
      const Tensor from = v[1].sliced(0, b, 1), to = y.sliced(0, b, 1);
      const int64_t head = std::min(count, length - start);
      context.copy(from.sliced(axis, 0, head), to.sliced(axis, start, head));
      context.copy(from.sliced(axis, head, count - head), to.sliced(axis, 0, count - head));
    }
    v.set(y);
  };
}

// Inputs: matrices, and optionally the diagonal. A zero of the type must have no bit set.
Step trilu(const Settings& settings) {
  return [upper = settings.flag("upper")](Context& context, Values& v) {
    require(v[0].rank() >= 2 && (!v.has(1) || v[1].count() == 1), "matrices, and one diagonal");
    const Tensor y = context.copied(v[0]);
    const int64_t diagonal = v.has(1) ? std::clamp(v[1].integer(0), -kTooLarge, kTooLarge) : 0, width = y.shape[-1];
    context.each(width ? y.count() / width : 0, width, [&](int64_t row, int) {
      const int64_t edge = std::clamp<int64_t>(row % y.shape[-2] + diagonal + !upper, 0, width);
      std::fill(y.at(row * width + (upper ? 0 : edge)), y.at(row * width + (upper ? edge : width)), 0);
    });
    v.set(y);
  };
}

const StepKind kinds[] = {{"gather_nd", gather_nd},
                          {"scatter_nd", scatter_nd},
                          {"gather_elements", gather_elements},
                          {"scatter_elements", scatter_elements},
                          {"tensor_scatter", tensor_scatter},
                          {"one_hot", one_hot},
                          {"reverse_sequence", reverse_sequence},
                          {"trilu", trilu}};

}  // namespace
}  // namespace sonnx
