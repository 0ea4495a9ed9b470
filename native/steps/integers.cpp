// Arithmetic on sizes, positions, masks and integer sums: exact, and in plain loops.
#include <atomic>
#include <cmath>

#include "runtime/step.hpp"
#include "runtime/tiling.hpp"
#include "steps/reduced.hpp"

namespace sonnx {
namespace {

constexpr int kPartSize = 1024;

// Calls `body` with a pointer to the elements.
template <class Body> void with_elements(const Tensor& x, const Body& body) {
  switch (x.type) {
    case Type::i64: return body(x.as<int64_t>());
    case Type::i32: return body(x.as<int32_t>());
    case Type::f32: return body(x.as<float>());
    default: return body(x.as<uint8_t>());
  }
}

Type checked(Type type) {
  require(type == Type::i64 || type == Type::i32 || type == Type::f32 || type == Type::boolean,
          "int64, int32, float32 or bool");
  return type;
}

// ONNX leaves floats that are out of range undefined; these become the lowest integer.
int64_t whole(float x) { return std::fabs(x) < 0x1p63F ? static_cast<int64_t>(x) : INT64_MIN; }
int64_t whole(uint8_t truth) { return truth != 0; }
template <class Integer> int64_t whole(Integer x) { return x; }

// A part of an operand as a run of `Word`s: where it lies if it is one, and otherwise in `space`.
template <class Word>
const Word* read(const Tensor& x, const Tiling& tiling, const Tiling::Part& part, int operand, Word* space) {
  const int64_t stride = tiling.stride(operand), row_stride = tiling.row_stride(operand), count = part.columns;
  const bool is_a_run = stride == 1 && (part.rows == 1 || row_stride == count);
  if (is_a_run && x.type == (sizeof(Word) == 4 ? Type::i32 : Type::i64))
    return x.as<Word>() + tiling.offset(part, operand);
  with_elements(x, [&](const auto* from) {
    from += tiling.offset(part, operand);
    for (Word* to = space; to < space + part.rows * count; to += count, from += row_stride) {
      if (stride == 0) {
        std::fill_n(to, count, static_cast<Word>(whole(*from)));
      } else if (stride == 1) {
        std::transform(from, from + count, to, [](auto element) { return static_cast<Word>(whole(element)); });
      } else {
        for (int64_t c = 0; c < count; ++c) to[c] = static_cast<Word>(whole(from[c * stride]));
      }
    }
  });
  return space;
}

template <class Word> void write(const Word* from, int64_t count, const Tensor& y, int64_t offset) {
  with_elements(y, [=](auto* to) {
    using Element = std::remove_pointer_t<decltype(to)>;
    std::transform(from, from + count, to + offset,
                   [](Word x) { return static_cast<Element>(sizeof(Element) == 1 ? x != 0 : x); });
  });
}

// False for a divisor of 0, or of -1, which can overflow.
template <class Word> bool compute(Op op, int64_t count, const Word* a, const Word* b, const Word* c,
                                   Word* __restrict to) {
  const auto each = [&](auto f) {
    for (int64_t i = 0; i < count; ++i) to[i] = static_cast<Word>(f(i));
    return true;
  };
  const auto wrapping = [&](int64_t i) { return static_cast<std::make_unsigned_t<Word>>(a[i]); };
  switch (op) {
    case Op::copy: return each(wrapping);
    case Op::neg: return each([&](int64_t i) { return -wrapping(i); });
    case Op::abs: return each([&](int64_t i) { return a[i] < 0 ? -wrapping(i) : wrapping(i); });
    case Op::add: return each([&](int64_t i) { return wrapping(i) + b[i]; });
    case Op::sub: return each([&](int64_t i) { return wrapping(i) - b[i]; });
    case Op::mul: return each([&](int64_t i) { return wrapping(i) * b[i]; });
    case Op::div:
      return std::none_of(b, b + count, [](Word x) { return x == 0 || x == -1; }) &&
             each([&](int64_t i) { return a[i] / b[i]; });
    case Op::max: return each([&](int64_t i) { return std::max(a[i], b[i]); });
    case Op::min: return each([&](int64_t i) { return std::min(a[i], b[i]); });
    case Op::less: return each([&](int64_t i) { return a[i] < b[i]; });
    case Op::less_equal: return each([&](int64_t i) { return a[i] <= b[i]; });
    case Op::equal: return each([&](int64_t i) { return a[i] == b[i]; });
    case Op::select: return each([&](int64_t i) { return a[i] ? b[i] : c[i]; });
    default: return false;
  }
}

template <class Word> bool compute_part(Op op, const Values& v, const Tiling& tiling, int64_t index, const Tensor& y) {
  const Tiling::Part part = tiling.part(index);
  const int64_t count = part.rows * part.columns, offset = tiling.offset(part, 3);
  Word space[4][kPartSize];
  const Word* operands[3] = {};
  for (int i = 0; i < arity_of(op); ++i) operands[i] = read(v[i], tiling, part, i, space[i]);
  const bool in_place = y.type == (sizeof(Word) == 4 ? Type::i32 : Type::i64);
  if (!compute(op, count, operands[0], operands[1], operands[2], in_place ? y.as<Word>() + offset : space[3]))
    return false;
  if (!in_place) write(space[3], count, y, offset);
  return true;
}

Step integers(const Settings& settings) {
  return [op = op_named(settings.text("op")), type = checked(settings.type("type"))](Context& context, Values& v) {
    const int arity = arity_of(op);
    Dims shape;
    for (int i = 0; i < arity; ++i) shape = broadcast_shapes(shape, v[i].shape);
    const Dims order = v[0].shape == shape ? v[0].memory_order() : Dims::counting(shape.size());
    const Tensor y = context.allocate(type, shape, order);
    bool is_wide = type == Type::i64;  // 32 bits vectorise better where they are enough
    Dims strides[] = {y.strides, y.strides, y.strides};
    for (int i = 0; i < arity; ++i) {
      is_wide |= checked(v[i].type) == Type::i64 || v[i].type == Type::f32;
      strides[i] = v[i].broadcast(shape).strides;
    }
    const Tiling tiling(shape, order, {&strides[0], &strides[1], &strides[2], &y.strides}, kPartSize);
    std::atomic<bool> defined = true;
    context.each(tiling.count(), 2 * tiling.part_size(), [&](int64_t index, int) {
      if (!(is_wide ? compute_part<int64_t> : compute_part<int32_t>)(op, v, tiling, index, y)) defined = false;
    });
    require(defined, "an operation on integers, and ordinary divisors");
    v.set(y);
  };
}

Tensor float_range(Context& context, const Values& v) {
  for (int i = 0; i < 3; ++i) require(v[i].type == Type::f32 && v[i].count() == 1, "three numbers");
  const float start = *v[0].as<float>(), step = *v[2].as<float>(),
              count = std::ceil((*v[1].as<float>() - start) / step);
  require(std::abs(count) < static_cast<float>(kTooLarge), "a finite number of steps");
  Tensor y = context.allocate(Type::f32, {std::max<int64_t>(whole(count), 0)});
  for (int64_t i = 0; i < y.shape[0]; ++i) y.as<float>()[i] = start + static_cast<float>(i) * step;
  return y;
}

Step range(const Settings&) {
  return [](Context& context, Values& v) {
    if (v[0].type == Type::f32) return v.set(float_range(context, v));
    for (int i = 0; i < 3; ++i) {
      require(v[i].count() == 1 && v[i].integer(0) > -kTooLarge && v[i].integer(0) < kTooLarge,
              "three ordinary integers");
    }
    const int64_t start = v[0].integer(0), step = v[2].integer(0),
                  span = (v[1].integer(0) - start) * (step < 0 ? -1 : 1);
    require(step != 0, "a step that is not 0");
    const Tensor y = context.allocate(checked(v[0].type), {divide_up(std::max<int64_t>(span, 0), std::abs(step))});
    for (int64_t i = 0, value = start; i < y.shape[0]; ++i, value += step) write(&value, 1, y, i);
    v.set(y);
  };
}

// Folds the "axes" with add, mul, max or min.
Step reduce_integers(const Settings& settings) {
  const Op op = op_named(settings.text("op"));
  require(op == Op::add || op == Op::mul || op == Op::max || op == Op::min, "add, mul, max or min");
  return [op, axes = settings.integers("axes"), keep = settings.flag("keepdims")](Context& context, Values& v) {
    require(v[0].type == Type::i64 || v[0].type == Type::i32, "int64 or int32");
    const Reduced split(v[0], axes, 0, keep);
    const Tensor x = context.dense(v[0].permuted(split.kept + split.reduced)),
                 y = context.allocate(x.type, split.shape);
    const auto fold = [op](uint64_t a, int64_t b) -> uint64_t {
      if (op == Op::add || op == Op::mul) return op == Op::add ? a + b : a * b;
      return op == Op::max ? std::max(static_cast<int64_t>(a), b) : std::min(static_cast<int64_t>(a), b);
    };
    context.each(y.count(), 4 * split.count, [&](int64_t row, int) {
      uint64_t total = x.integer(row * split.count);
      for (int64_t i = 1; i < split.count; ++i) total = fold(total, x.integer(row * split.count + i));
      const auto result = static_cast<int64_t>(total);
      write(&result, 1, y, row);
    });
    v.set(y);
  };
}

const StepKind kinds[] = {{"integers", integers}, {"range", range}, {"reduce_integers", reduce_integers}};

}  // namespace
}  // namespace sonnx
