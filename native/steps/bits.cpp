// Bit packing of dense tensors. Results are given their final shape by the caller.
#include "runtime/step.hpp"
#include "steps/levels.hpp"
#include "steps/min_max.hpp"

namespace sonnx {
namespace {

// Calls `body(first, count)` over packed bytes, in stretches that start on a cache line.
template <class Body> void by_lines(Context& context, int64_t bytes, const Body& body) {
  context.ranges(divide_up(bytes, 64), 64,
                 [&](int64_t first, int64_t last, int) { body(64 * first, std::min(64 * last, bytes) - 64 * first); });
}

Tensor dense_bytes(Context& context, const Tensor& x) {
  require(size_of(x.type) == 1, "elements of one byte");
  return context.dense(x);
}

Tensor transposed_bytes(Context& context, const Tensor& x) { return context.copied(x.permuted({0, 2, 1})); }

Step pack_signs(const Settings&) {
  return [](Context& context, Values& v) {
    require((is_float(v[0].type) || v[0].type == Type::i8) && v[0].count() % 8 == 0, "floats or int8, eight at a time");
    const Tensor x = context.dense(v[0]), y = context.allocate(Type::u8, {x.count() / 8});
    by_lines(context, y.count(),
             [&](int64_t i, int64_t n) { context.kernels.pack_signs(x.at(8 * i), x.type, n, y.as<uint8_t>() + i); });
    v.set(y);
  };
}

// Inputs: [rows, bytes], and a scale for each row.
Step unpack_signs(const Settings&) {
  return [](Context& context, Values& v) {
    require(v[0].rank() == 2 && v[1].count() == v[0].shape[0], "a matrix, and a scale for each row");
    const Tensor x = dense_bytes(context, v[0]), scales = context.dense_floats(v[1]),
                 y = context.allocate(Type::f32, {8 * x.count()});
    const int64_t width = x.shape[1];
    by_lines(context, x.count(), [&](int64_t i, int64_t n) {
      for (const int64_t end = i + n; i < end; i += n) {
        n = std::min(end - i, width - i % width);
        context.kernels.unpack_signs(x.as<uint8_t>() + i, n, scales.as<float>()[i / width], y.as<float>() + 8 * i);
      }
    });
    v.set(y);
  };
}

int bits_of(const Settings& settings) {
  require(settings.integer("bits") == 2 || settings.integer("bits") == 4, "2 or 4 bits");
  return static_cast<int>(settings.integer("bits"));
}

Step pack_codes(const Settings& settings) {
  return [bits = bits_of(settings)](Context& context, Values& v) {
    const int64_t each = 8 / bits, whole = v[0].count() / each;
    const Tensor x = dense_bytes(context, v[0]), y = context.allocate(Type::u8, {divide_up(x.count(), each)});
    by_lines(context, whole, [&](int64_t i, int64_t n) {
      context.kernels.pack_codes(x.as<uint8_t>() + each * i, bits, n, y.as<uint8_t>() + i);
    });
    uint8_t rest[4] = {};
    std::copy(x.as<uint8_t>() + whole * each, x.as<uint8_t>() + x.count(), rest);
    context.kernels.pack_codes(rest, bits, y.count() - whole, y.as<uint8_t>() + whole);
    v.set(y);
  };
}

Step unpack_codes(const Settings& settings) {
  return [bits = bits_of(settings)](Context& context, Values& v) {
    const int64_t each = 8 / bits;
    const Tensor x = dense_bytes(context, v[0]), y = context.allocate(Type::u8, {x.count() * each});
    by_lines(context, x.count(), [&](int64_t i, int64_t n) {
      context.kernels.unpack_codes(x.as<uint8_t>() + i, bits, n, y.as<uint8_t>() + each * i);
    });
    v.set(y);
  };
}

// [matrices, rows, columns] of int32. When transposing, rows are paired first, so that only bytes are transposed.
Step pack_pairs(const Settings& settings) {
  return [transposed = settings.flag("transposed")](Context& context, Values& v) {
    require(v[0].type == Type::i32 && v[0].rank() == 3 && v[0].shape[transposed ? 1 : 2] % 2 == 0,
            "int32 matrices of an even size");
    const Tensor x = context.dense(v[0]);
    const int64_t width = x.shape[2];
    const Tensor y =
        context.allocate(Type::i8, transposed ? Dims{x.shape[0], x.shape[1] / 2, width} : Dims{x.count() / 2});
    if (!transposed) {
      by_lines(context, y.count(), [&](int64_t i, int64_t n) {
        context.kernels.pack_pairs(x.as<int32_t>() + 2 * i, nullptr, n, y.as<uint8_t>() + i);
      });
      return v.set(y);
    }
    context.each(y.shape[0] * y.shape[1], width, [&](int64_t r, int) {
      const int32_t* high = x.as<int32_t>() + 2 * r * width;
      context.kernels.pack_pairs(high, high + width, width, y.as<uint8_t>() + r * width);
    });
    v.set(transposed_bytes(context, y));
  };
}

// The reverse, to int32 or, with a "scale", to float32.
Step unpack_pairs(const Settings& settings) {
  const bool transposed = settings.flag("transposed"), is_signed = settings.flag("signed");
  return [=, scaled = settings.has("scale"), scale = settings.number("scale")](Context& context, Values& v) {
    require(v[0].rank() == 3, "matrices");
    const Tensor given = dense_bytes(context, v[0]), x = transposed ? transposed_bytes(context, given) : given;
    const Tensor y = context.allocate(scaled ? Type::f32 : Type::i32, {2 * x.count()});
    const auto unpack = [&](int64_t i, int64_t n) {
      context.kernels.unpack_pairs(x.as<uint8_t>() + i, n, is_signed, scaled ? &scale : nullptr, y.at(2 * i),
                                   transposed ? y.at(2 * i + n) : nullptr);
    };
    if (transposed) {
      context.each(x.shape[0] * x.shape[1], x.shape[2], [&](int64_t r, int) { unpack(r * x.shape[2], x.shape[2]); });
    } else {
      by_lines(context, x.count(), unpack);
    }
    v.set(y);
  };
}

// Sixteen levels between the tensor's least and greatest value, sixteen codes to an int64.
Step pack_range(const Settings&) {
  return [](Context& context, Values& v) {
    require(v[0].type == Type::f32, "float32");
    const Tensor x = context.dense(v[0]), y = context.allocate(Type::i64, {divide_up(x.count(), 16)});
    const auto [lowest, highest] = min_max_of(context, x);
    const float range = x.count() ? range_of_levels(lowest, highest) : 1;
    const int64_t whole = x.count() / 16;
    by_lines(context, 8 * whole, [&, low = lowest](int64_t i, int64_t n) {
      context.kernels.pack_range(x.as<float>() + 2 * i, n, low, range, y.as<uint8_t>() + i);
    });
    float rest[16];
    std::fill(std::copy(x.as<float>() + 16 * whole, x.as<float>() + x.count(), rest), rest + 16, lowest);
    context.kernels.pack_range(rest, 8 * (y.count() - whole), lowest, range, y.as<uint8_t>() + 8 * whole);
    v.set(y);
  };
}

const StepKind kinds[] = {{"pack_signs", pack_signs}, {"unpack_signs", unpack_signs},
                          {"pack_codes", pack_codes}, {"unpack_codes", unpack_codes},
                          {"pack_pairs", pack_pairs}, {"unpack_pairs", unpack_pairs},
                          {"pack_range", pack_range}};

}  // namespace
}  // namespace sonnx
