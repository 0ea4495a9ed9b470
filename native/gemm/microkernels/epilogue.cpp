// From a tile of accumulators to stored results, in one pass.
// Each operation rounds on its own, so that results are the same on every path and every target.
#include "gemm/epilogue.hpp"

#include "simd/convert.hpp"
#include "simd/math.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

using Row = F32[kVectors];
using Source = EpilogueOp::Source;

// row[v] = stage(row[v], v). Going stage by stage over a row keeps the long chains of its vectors side by side.
template <class Stage> SONNX_INLINE void change(Row& row, Stage stage) {
  unroll<kVectors>(SONNX_EACH(v) { row[v] = stage(row[v], v); });
}
#define SONNX_STAGE(x, v) [&]([[maybe_unused]] F32 x, [[maybe_unused]] int v) __attribute__((always_inline))

bool is_byte(Type type) { return type == Type::u8 || type == Type::i8; }

SONNX_INLINE U32 offset_at(const Epilogue& e, int64_t column) {
  const U32 totals = e.column_total ? load<U32>(e.column_total + column) : U32{};
  return load<U32>(e.offset + column) - static_cast<uint32_t>(e.input_zero) * totals;
}

// Arrays by column are padded to a whole panel; the operand and the output are not.
SONNX_INLINE void load_operand(const Epilogue& e, int64_t at, int columns, Row& row) {
  with_activation_type(e.operand_type, [&](auto type) __attribute__((always_inline)) {
    constexpr Type kType = decltype(type)::value;
    unroll<kVectors>(SONNX_EACH(v) {
      const int c = v * kLanes;
      if (c < columns) row[v] = load_some_as<kType>(e.operand + (at + c) * size_of(kType), columns - c);
      if constexpr (size_of(kType) == 1) row[v] = (row[v] - e.operand_zero) * e.operand_scale;
    });
  });
}

template <Type T> SONNX_INLINE void store_row(char* output, int64_t at, int columns, const Row& row) {
  unroll<kVectors>(SONNX_EACH(v) {
    const int c = v * kLanes;
    if (c < columns) store_some_as<T>(output + (at + c) * size_of(T), row[v], columns - c);
  });
}

SONNX_INLINE void apply(const Epilogue& e, const EpilogueOp& op, Row& row, const Row& b) {
  switch (op.op) {
    case Op::add: return change(row, SONNX_STAGE(x, v) { return x + b[v]; });
    case Op::mul: return change(row, SONNX_STAGE(x, v) { return x * b[v]; });
    case Op::clip: return change(row, SONNX_STAGE(x, v) { return clamp(x, b[v], splat(op.c)); });
    case Op::round: return change(row, SONNX_STAGE(x, v) { return round_even(x); });
    case Op::round_f16: return change(row, SONNX_STAGE(x, v) { return round_to_f16(x); });
    case Op::round_bf16: return change(row, SONNX_STAGE(x, v) { return round_to_bf16(x); });
    case Op::gelu: return change(row, SONNX_STAGE(x, v) { return gelu(x); });
    case Op::gelu_tanh: return change(row, SONNX_STAGE(x, v) { return gelu_tanh(x); });
    case Op::silu: return change(row, SONNX_STAGE(x, v) { return silu(x); });
    case Op::hard_swish: return change(row, SONNX_STAGE(x, v) { return hard_swish(x); });
    case Op::quantize:
      if (op.b != 1) change(row, SONNX_STAGE(x, v) { return x / b[v]; });
      return change(row, SONNX_STAGE(x, v) { return round_even(x) + op.c; });
    default: break;
  }
  float arguments[3][kPanel];
  unroll<kVectors>(SONNX_EACH(v) {
    store(arguments[0] + v * kLanes, row[v]);
    store(arguments[1] + v * kLanes, b[v]);
    store(arguments[2] + v * kLanes, splat(op.c));
  });
  e.map(op.op, arguments[0], arguments[1], arguments[2], kPanel, arguments[0]);
  change(row, SONNX_STAGE(x, v) { return load(arguments[0] + v * kLanes); });
}

// Any list, a row at a time.
template <bool Whole> void interpret(const Epilogue& e, const Accumulators& given) {
  const Accumulators acc = given;  // a copy, which stores to the output cannot alias
  const int64_t column = acc.first_column;
  const int columns = Whole ? kPanel : acc.columns;
  U32 offset[kVectors] = {};
  if (e.offset) unroll<kVectors>(SONNX_EACH(v) { offset[v] = offset_at(e, column + v * kLanes); });
  const auto* values = static_cast<const float*>(acc.values);
  for (int64_t r = 0, at = acc.first_row * e.stride + column; r < acc.rows; ++r, at += e.stride, values += kPanel) {
    Row row = {};
    change(row, SONNX_STAGE(x, v) { return v * kLanes < columns ? load(values + v * kLanes) : x; });
    if (e.offset) {
      change(row, SONNX_STAGE(x, v) { return as<F32>(as<U32>(x) + offset[v]); });
      if (e.weight_zero) {
        const auto total = static_cast<uint32_t>(acc.row_total[r]);
        const int32_t* zeros = e.weight_zero + column;
        change(row, SONNX_STAGE(x, v) { return as<F32>(as<U32>(x) - total * load<U32>(zeros + v * kLanes)); });
      }
      if (e.output_type == Type::i32) {
        store_row<Type::f32>(e.output, at, columns, row);  // the bits as they are
        continue;
      }
      change(row, SONNX_STAGE(x, v) { return to_float(as<I32>(x)); });
    }
    for (const EpilogueOp *op = e.ops, *end = op + e.op_count; op != end; ++op) {
      Row b = {};
      if (op->column) {
        change(b, SONNX_STAGE(x, v) { return load(op->column + column + v * kLanes); });
      } else if (op->source == Source::operand) {
        load_operand(e, at, columns, b);
      } else {
        change(b, SONNX_STAGE(x, v) { return splat(op->b); });
      }
      apply(e, *op, row, b);
    }
    with_activation_type(e.output_type, [&](auto type) __attribute__((always_inline)) {
      store_row<decltype(type)::value>(e.output, at, columns, row);
    });
  }
}

// Layers with float32 results: a scale, a bias, a residual and a clip.
template <bool Integers, bool Residual, bool Clips> void float_rows(const Epilogue& e, const Accumulators& given) {
  const Accumulators acc = given;
  const CommonEpilogue common = e.common;
  const int64_t column = acc.first_column, stride = e.stride;
  U32 offset[kVectors] = {};
  if constexpr (Integers) unroll<kVectors>(SONNX_EACH(v) { offset[v] = offset_at(e, column + v * kLanes); });
  Row scale = {}, bias = {};
  change(scale, SONNX_STAGE(x, v) { return common.scale ? load(common.scale + column + v * kLanes) : splat(1.0F); });
  change(bias, SONNX_STAGE(x, v) { return common.bias ? load(common.bias + column + v * kLanes) : splat(-0.0F); });
  const auto *values = static_cast<const float*>(acc.values), *operand = reinterpret_cast<const float*>(e.operand);
  char* output = e.output;
  for (int64_t r = 0, at = acc.first_row * stride + column; r < acc.rows; ++r, at += stride, values += kPanel) {
    Row row = {};
    change(row, SONNX_STAGE(x, v) { return load(values + v * kLanes); });
    if constexpr (Integers) change(row, SONNX_STAGE(x, v) { return to_float(as<I32>(as<U32>(x) + offset[v])); });
    change(row, SONNX_STAGE(x, v) { return x * scale[v] + bias[v]; });
    if constexpr (Residual) change(row, SONNX_STAGE(x, v) { return x + load(operand + at + v * kLanes); });
    if constexpr (Clips) change(row, SONNX_STAGE(x, v) { return clamp(x, splat(common.low), splat(common.high)); });
    store_row<Type::f32>(output, at, kPanel, row);
  }
}

// The layers of an int8 network. `Operand` is opaque for those with no residual, and then the divisor is 1.
template <Type Operand, bool Clips, bool Whole> void requantize_rows(const Epilogue& e, const Accumulators& given) {
  constexpr bool kResidual = Operand != Type::opaque;
  const Accumulators acc = given;
  const CommonEpilogue common = e.common;
  const int64_t column = acc.first_column, stride = e.stride;
  const int columns = Whole ? kPanel : acc.columns;
  U32 offset[kVectors];
  Row scale, bias;
  unroll<kVectors>(SONNX_EACH(v) {
    offset[v] = offset_at(e, column + v * kLanes);
    scale[v] = load(common.scale + column + v * kLanes);
    bias[v] = common.bias ? load(common.bias + column + v * kLanes) : F32{};
  });
  // The clip comes after the division here, and keeps values in the range that `store_codes` takes.
  const F32 divisor = splat(kResidual ? common.divisor : 1), inverse = 1 / divisor, beyond = splat(1024.0F);
  const F32 low = at_most(common.low / divisor, beyond), high = Clips ? at_most(common.high / divisor, beyond) : beyond;
  const uint8_t flip = e.output_type == Type::i8 ? 128 : 0;
  const auto zero = static_cast<int16_t>(saturated(splat(common.zero), -128, 255)[0] + flip);
  const float operand_zero = e.operand_zero, operand_scale = e.operand_scale;
  const auto* values = static_cast<const float*>(acc.values);
  const char* operands = e.operand;
  char* output = e.output;
  for (int64_t r = 0, at = acc.first_row * stride + column; r < acc.rows; ++r, at += stride, values += kPanel) {
    Row row = {}, operand = {};
    change(row, SONNX_STAGE(x, v) { return to_float(as<I32>(load<U32>(values + v * kLanes) + offset[v])); });
    change(row, SONNX_STAGE(x, v) { return x * scale[v] + bias[v]; });
    if constexpr (kResidual) {
      change(
          operand, SONNX_STAGE(x, v) {
            const int c = v * kLanes;
            return c < columns ? load_some_as<Operand>(operands + at + c, columns - c) - operand_zero : x;
          });
      change(row, SONNX_STAGE(x, v) { return clamp(x, splat(common.inner_low), splat(common.inner_high)); });
      change(row, SONNX_STAGE(x, v) { return round_even(x) * common.inner_scale; });
      change(row, SONNX_STAGE(x, v) { return x + operand[v] * operand_scale; });
      change(row, SONNX_STAGE(x, v) { return divided(x, divisor, inverse); });
    }
    change(row, SONNX_STAGE(x, v) { return at_most(Clips ? at_least(x, low) : x, high); });
    F32 codes{};  // a panel of bytes is at most a vector
    store_codes(Whole ? output + at : reinterpret_cast<char*>(&codes), row, zero, flip);
    if constexpr (!Whole) copy_short(output + at, &codes, columns);
  }
}

using Path = void (*)(const Epilogue&, const Accumulators&);

template <bool Clips, bool Whole> Path path_of_common(const Epilogue& e) {
  const CommonEpilogue& common = e.common;
  if (Whole && !e.weight_zero && e.output_type == Type::f32 && !common.requantizes && !common.quantizes) {
    if (!common.adds_operand) return e.offset ? float_rows<true, false, Clips> : float_rows<false, false, Clips>;
    if (e.operand_type == Type::f32) return e.offset ? float_rows<true, true, Clips> : float_rows<false, true, Clips>;
  }
  if (e.offset && !e.weight_zero && common.scale && common.quantizes && is_byte(e.output_type)) {
    if (!common.adds_operand && !common.requantizes && common.divisor == 1)
      return requantize_rows<Type::opaque, Clips, Whole>;
    if (common.adds_operand && common.requantizes && is_byte(e.operand_type))
      return e.operand_type == Type::u8 ? requantize_rows<Type::u8, Clips, Whole>
                                        : requantize_rows<Type::i8, Clips, Whole>;
  }
  return interpret<Whole>;
}

template <bool Whole> Path path_of(const Epilogue& e) {
  if (!e.common.matches) return interpret<Whole>;
  return e.common.clips ? path_of_common<true, Whole>(e) : path_of_common<false, Whole>(e);
}

void epilogue(const Epilogue& e, const Accumulators& acc) {
  (acc.columns == kPanel ? path_of<true>(e) : path_of<false>(e))(e, acc);
}

}  // namespace

void add_epilogue(Kernels& kernels) { kernels.epilogue = epilogue; }

}  // namespace sonnx::SONNX_TARGET
