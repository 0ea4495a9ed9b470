// Steps that move elements without changing them.
#include <cstring>

#include "runtime/kv_cache.hpp"
#include "runtime/step.hpp"

namespace sonnx {
namespace {

// Joins dense tensors in one parallel pass.
void join_dense(Context& context, const std::vector<Tensor>& parts, int axis, const Tensor& y) {
  const int64_t inner = y.shape.part(axis + 1, y.rank()).product() * size_of(y.type), row = y.shape[axis] * inner;
  context.ranges(y.count() * size_of(y.type) / 64 + 1, 16, [&](int64_t first_line, int64_t last_line, int) {
    const int64_t first = first_line * 64, last = std::min(last_line * 64, y.count() * size_of(y.type));
    for (int64_t outer = first / row, at = outer * row; at < last; ++outer) {
      for (const Tensor& part : parts) {
        const int64_t bytes = part.shape[axis] * inner, from = std::max(at, first), to = std::min(at + bytes, last);
        if (from < to) std::memcpy(y.data + from, part.data + outer * bytes + (from - at), to - from);
        at += bytes;
      }
    }
  });
}

Step concat(const Settings& settings) {
  return [given = settings.integer("axis")](Context& context, Values& v) {
    const int axis = v[0].axis(given);
    Dims shape = v[0].shape;
    shape[axis] = 0;
    int largest = 0;
    for (int i = 0; i < v.size(); ++i) {
      require(v[i].declared_type() == v[0].declared_type() && v[i].rank() == v[0].rank(),
              "inputs of one type and rank");
      shape[axis] = times(shape[axis] + v[i].shape[axis], 1);
      Dims others = v[i].shape;
      others[axis] = shape[axis];
      require(others == shape, "inputs that differ only along the axis");
      if (v[i].count() > v[largest].count()) largest = i;
    }
    if (const auto cache = v.size() == 2 ? KvCache::ending_with(v[0], axis) : nullptr)
      return v.set(cache->append(context, v[1]));
    v.widen_inputs(context);
    // Channels stay last if they were; otherwise the result is dense, as it may well be an output.
    const Dims order = v[largest].memory_order();
    const bool keep_order = axis == 1 && order[-1] == 1;
    const Tensor y = keep_order ? context.allocate(v[0].type, shape, order) : context.allocate(v[0].type, shape);
    std::vector<Tensor> dense;
    for (int i = 0; i < v.size() && v[i].is_dense(); ++i) dense.push_back(v[i]);
    if (static_cast<int>(dense.size()) == v.size() && y.is_dense() && y.count() > 0) {
      join_dense(context, dense, axis, y);
    } else {
      for (int64_t i = 0, first = 0; i < v.size(); ++i) {
        const Tensor& part = v[static_cast<int>(i)];
        context.copy(part, y.sliced(axis, first, part.shape[axis]));
        first += part.shape[axis];
      }
    }
    v.set(y);
  };
}

// Entries `places` along one axis, in a dense tensor of `shape`.
Tensor take(Context& context, const Tensor& from, int axis, const std::vector<int64_t>& places, const Dims& shape) {
  const Tensor x = context.dense(from);
  Tensor y = context.allocate(x.type, shape);
  const int64_t inner = x.shape.part(axis + 1, x.rank()).product(), bytes = inner * size_of(x.type);
  const auto count = static_cast<int64_t>(places.size());
  if (y.count() == 0) return y;
  context.ranges(y.count() / inner, inner + 8, [&](int64_t first, int64_t last, int) {
    int64_t outer = first / count, place = first % count;
    for (int64_t i = first; i < last; ++i) {
      const char* source = x.data + (outer * x.shape[axis] + places[place]) * bytes;
      bytes == 4 ? std::memcpy(y.data + i * 4, source, 4) : std::memcpy(y.data + i * bytes, source, bytes);
      if (++place < count) continue;
      place = 0;
      ++outer;
    }
  });
  return y;
}

Tensor gathered(Context& context, const Tensor& x, const Tensor& given, int axis) {
  const Tensor indices = context.dense(given);
  std::vector<int64_t> places(indices.count());
  for (size_t i = 0; i < places.size(); ++i)
    places[i] = checked_index(indices.integer(static_cast<int64_t>(i)), x.shape[axis]);
  const Dims shape = x.shape.part(0, axis) + indices.shape + x.shape.part(axis + 1, x.rank());
  return places.size() == 1 ? context.reshaped(x.sliced(axis, places[0], 1), shape)
                            : take(context, x, axis, places, shape);
}

Step gather(const Settings& settings) {
  return [given = settings.integer("axis")](Context& context, Values& v) {
    v.set(gathered(context, v[0], v[1], v[0].axis(given)));
  };
}

// Inputs: x and the condition. Without an "axis", x is flattened.
Step compress(const Settings& settings) {
  return [flattens = !settings.has("axis"), given = settings.integer("axis")](Context& context, Values& v) {
    const Tensor x = flattens ? context.reshaped(v[0], {v[0].count()}) : v[0], condition = context.dense(v[1]);
    const int axis = x.axis(given);
    require(condition.type == Type::boolean && condition.rank() == 1, "a list of conditions");
    std::vector<int64_t> places;
    for (int64_t i = 0; i < condition.shape[0]; ++i) {
      if (condition.as<uint8_t>()[i]) places.push_back(checked_index(i, x.shape[axis]));
    }
    Dims shape = x.shape;
    shape[axis] = static_cast<int64_t>(places.size());
    v.set(take(context, x, axis, places, shape));
  };
}

// Rows of a table of 4-bit codes that is kept two to a byte. Inputs: uint8 [rows, width / 2], and the indices.
Step gather_nibbles(const Settings& settings) {
  const Type type = settings.type("type");
  require(type == Type::i4 || type == Type::u4 || type == Type::e2m1, "a 4-bit type");
  return [type](Context& context, Values& v) {
    require(v[0].type == Type::u8 && v[0].rank() == 2, "a matrix of bytes");
    const Tensor bytes = context.dense(gathered(context, v[0], v[1], 0));
    const Tensor y = context.allocate(type, v[1].shape + Dims{2 * v[0].shape[1]});
    context.kernels.unpack_codes(bytes.as<uint8_t>(), 4, bytes.count(), y.as<uint8_t>());
    v.set(y);
  };
}

// Lays out a scale or zero point (input 0) so that it broadcasts against the data (input 1).
Step spread(const Settings& settings) {
  const int64_t given = settings.integer("axis", 1), block = settings.integer("block_size");
  require(block >= 0 && block < kTooLarge, "a block size that is not negative");
  return [=](Context& context, Values& v) {
    const Tensor &scale = v[0], &x = v[1];
    if (scale.count() == 1 && (scale.rank() <= 1 || !block)) return v.set(context.reshaped(scale, {}));
    const int axis = x.axis(given);
    if (!block) {
      require(scale.shape == Dims{x.shape[axis]}, "a scale for each index of the axis");
      return v.set(context.reshaped(scale, scale.shape + Dims::filled(x.rank() - axis - 1, 1)));
    }
    Dims blocks = x.shape;
    blocks[axis] = divide_up(blocks[axis], block);
    require(scale.shape == blocks, "a scale for each block");
    std::vector<int64_t> places(x.shape[axis]);
    for (int64_t i = 0; i < x.shape[axis]; ++i) places[i] = i / block;
    v.set(take(context, scale, axis, places, x.shape));
  };
}

// DepthToSpace or, with "to_depth", SpaceToDepth. Both sides are seen as [N, C, H, block, W, block].
Step shuffle_pixels(const Settings& settings) {
  const int64_t block = settings.integer("block");
  require(block > 0 && block < 1 << 20, "a positive block size");
  return [=, to_depth = settings.flag("to_depth"), depth_first = settings.flag("depth_first")](Context& context,
                                                                                               Values& v) {
    const Tensor& x = v[0];
    require(x.rank() == 4, "four axes");
    const int64_t n = x.shape[0], c = x.shape[1] / (to_depth ? 1 : block * block);
    const int64_t h = x.shape[2] / (to_depth ? block : 1), w = x.shape[3] / (to_depth ? block : 1);
    const Dims deep{n, times(c, block * block), h, w}, wide{n, c, times(h, block), times(w, block)},
        common{n, c, h, block, w, block};
    require(x.shape == (to_depth ? wide : deep), "sizes that divide into blocks");
    const Tensor y = context.allocate(x.type, to_depth ? deep : wide, x.memory_order());
    const Tensor& depths = to_depth ? y : x;
    const Tensor as_space = context.reshaped(to_depth ? x : y, common);
    const Tensor as_depth = depth_first
                                ? context.reshaped(depths, {n, block, block, c, h, w}).permuted({0, 3, 4, 1, 5, 2})
                                : context.reshaped(depths, {n, c, block, block, h, w}).permuted({0, 1, 4, 2, 5, 3});
    to_depth ? context.copy(as_space, as_depth) : context.copy(as_depth, as_space);
    v.set(y);
  };
}

const StepKind kinds[] = {{"concat", concat, Reads::as_stored}, {"gather", gather}, {"compress", compress},
                          {"gather_nibbles", gather_nibbles},   {"spread", spread}, {"shuffle_pixels", shuffle_pixels}};

}  // namespace
}  // namespace sonnx
