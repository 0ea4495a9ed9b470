// Steps that read or write by tensors of indices, and Trilu. Exporters build masks and caches with them.
#include <cstring>

#include "runtime/step.hpp"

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

// Without a reduction. Of updates to one place, the last stays.
Step scatter_nd(const Settings&) {
  return [](Context& context, Values& v) {
    const Tensor y = context.copied(v[0]), updates = context.dense(v[2]);
    const std::vector<int64_t> offsets = slice_offsets(context, y, v[1], 0);
    const Dims slice = slice_shape(y, v[1], 0);
    require(updates.type == y.type && updates.shape == v[1].shape.part(0, v[1].rank() - 1) + slice,
            "an update for each tuple of indices");
    const int64_t bytes = slice.product() * size_of(y.type);
    for (size_t i = 0; bytes && i < offsets.size(); ++i) std::memcpy(y.at(offsets[i]), updates.data + i * bytes, bytes);
    v.set(y);
  };
}

// Calls `visit(i, element)` with the element of `x` that entry i of the dense `indices` names along an axis.
template <class Visit> void each_element(const Tensor& x, const Tensor& indices, int axis, Visit visit) {
  require(indices.rank() == x.rank(), "indices of the data's rank");
  for (int i = 0; i < x.rank(); ++i) require(i == axis || indices.shape[i] <= x.shape[i], "indices within the data");
  Dims strides = x.strides;
  strides[axis] = 0;
  const int64_t width = indices.shape[-1], count = indices.count();
  for (int64_t first = 0; first < count; first += width) {
    for (int64_t i = first, offset = offset_of(first, indices.shape, strides); i < first + width;
         ++i, offset += strides[-1])
      visit(i, x.at(offset + checked_index(indices.integer(i), x.shape[axis]) * x.strides[axis]));
  }
}

Step gather_elements(const Settings& settings) {
  return [axis = settings.integer("axis")](Context& context, Values& v) {
    const Tensor &x = v[0], y = context.allocate(x.type, v[1].shape);
    each_element(x, context.dense(v[1]), x.axis(axis),
                 [&](int64_t i, const char* element) { std::memcpy(y.at(i), element, size_of(x.type)); });
    v.set(y);
  };
}

// Without a reduction. Of updates to one place, the last stays.
Step scatter_elements(const Settings& settings) {
  return [axis = settings.integer("axis")](Context& context, Values& v) {
    const Tensor y = context.copied(v[0]), updates = context.dense(v[2]);
    require(updates.type == y.type && updates.shape == v[1].shape, "an update for each index");
    each_element(y, context.dense(v[1]), y.axis(axis),
                 [&](int64_t i, char* element) { std::memcpy(element, updates.at(i), size_of(y.type)); });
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
                          {"trilu", trilu}};

}  // namespace
}  // namespace sonnx
