// Arithmetic on sizes, positions and masks: exact, in 64 bits, and too small to be worth vectors.
#include <cmath>

#include "runtime/step.hpp"
#include "runtime/tiling.hpp"

namespace sonnx {
namespace {

int64_t wrapped(uint64_t x) { return static_cast<int64_t>(x); }

int64_t compute(Op op, int64_t a, int64_t b, int64_t c) {
  switch (op) {
    case Op::copy: return a;
    case Op::neg: return wrapped(uint64_t{0} - a);
    case Op::abs: return a < 0 ? wrapped(uint64_t{0} - a) : a;
    case Op::add: return wrapped(static_cast<uint64_t>(a) + b);
    case Op::sub: return wrapped(static_cast<uint64_t>(a) - b);
    case Op::mul: return wrapped(static_cast<uint64_t>(a) * b);
    case Op::div: require(b != 0 && b != -1, "an ordinary divisor"); return a / b;
    case Op::max: return std::max(a, b);
    case Op::min: return std::min(a, b);
    case Op::less: return a < b;
    case Op::less_equal: return a <= b;
    case Op::equal: return a == b;
    case Op::select: return a ? b : c;
    default: throw Declined("expected an operation on integers");
  }
}

int64_t read(const Tensor& x, int64_t offset) {
  if (x.type != Type::f32) return x.integer(offset);
  require(std::fabs(x.as<float>()[offset]) < 0x1p31F, "floats within the range of int32");
  return static_cast<int64_t>(x.as<float>()[offset]);
}

void write(const Tensor& y, int64_t offset, int64_t value) {
  switch (y.type) {
    case Type::i64: y.as<int64_t>()[offset] = value; break;
    case Type::i32: y.as<int32_t>()[offset] = static_cast<int32_t>(value); break;
    case Type::f32: y.as<float>()[offset] = static_cast<float>(value); break;
    case Type::boolean: y.as<uint8_t>()[offset] = value != 0; break;
    default: throw Declined("expected a result of int64, int32, float32 or bool");
  }
}

Step integers(const Settings& settings) {
  return [op = op_named(settings.text("op")), type = settings.type("type")](Context& context, Values& v) {
    const Tensor &first = v[0], &second = v[v.has(1) ? 1 : 0], &third = v[v.has(2) ? 2 : 0];
    const Dims shape = broadcast_shapes(broadcast_shapes(first.shape, second.shape), third.shape);
    const Tensor a = first.broadcast(shape), b = second.broadcast(shape), c = third.broadcast(shape);
    const Tensor y = context.allocate(type, shape);
    const Tiling tiling(shape, Dims::counting(shape.size()), {&a.strides, &b.strides, &c.strides, &y.strides},
                        kTooLarge);
    for (int64_t i = 0; i < tiling.count(); ++i) {
      tiling.each(i, [&](auto at) { write(y, at(3), compute(op, read(a, at(0)), read(b, at(1)), read(c, at(2)))); });
    }
    v.set(y);
  };
}

Step range(const Settings&) {
  return [](Context& context, Values& v) {
    for (int i = 0; i < 3; ++i) {
      require(v[i].count() == 1 && v[i].integer(0) > -kTooLarge && v[i].integer(0) < kTooLarge,
              "three ordinary integers");
    }
    const int64_t start = v[0].integer(0), step = v[2].integer(0),
                  span = (v[1].integer(0) - start) * (step < 0 ? -1 : 1);
    require(step != 0, "a step that is not 0");
    const Tensor y = context.allocate(v[0].type, {divide_up(std::max<int64_t>(span, 0), std::abs(step))});
    for (int64_t i = 0; i < y.shape[0]; ++i) write(y, i, start + i * step);
    v.set(y);
  };
}

const StepKind kinds[] = {{"integers", integers}, {"range", range}};

}  // namespace
}  // namespace sonnx
