// From a tile of accumulators to stored results: scale, bias, residual, activation and quantization in one pass.
// Each operation rounds on its own, so that integer results are the same on every target.
#include "gemm/epilogue.hpp"

#include "simd/convert.hpp"
#include "simd/math.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

using Row = F32[kVectors];

template <class Stage> SONNX_INLINE void change(Row& row, Stage stage) {
  unroll<kVectors>(SONNX_EACH(v) { row[v] = stage(row[v], v * kLanes); });
}
#define SONNX_STAGE(x, c) [&]([[maybe_unused]] F32 x, [[maybe_unused]] int c) __attribute__((always_inline))

SONNX_INLINE void activate(const Epilogue& f, Row& row) {
  switch (f.activation) {
    case Op::clip: return change(row, SONNX_STAGE(x, c) { return clamp(x, splat(f.low), splat(f.high)); });
    case Op::gelu: return change(row, SONNX_STAGE(x, c) { return gelu(x); });
    case Op::gelu_tanh: return change(row, SONNX_STAGE(x, c) { return gelu_tanh(x); });
    case Op::silu: return change(row, SONNX_STAGE(x, c) { return silu(x); });
    case Op::hard_swish: return change(row, SONNX_STAGE(x, c) { return hard_swish(x); });
    default: return;
  }
}

SONNX_INLINE U32 offset_at(const Epilogue& f, int64_t column) {
  const U32 totals = f.column_total ? load<U32>(f.column_total + column) : U32{};
  return load<U32>(f.offset + column) - static_cast<uint32_t>(f.input_zero) * totals;
}

// Arrays by column are padded to a whole panel; the operand and the output are not.
template <bool Whole, bool Rounds> void general_epilogue(const Epilogue& given, const Accumulators& acc) {
  const Epilogue f = given;  // a copy, which stores to the output cannot alias
  const int64_t column = acc.first_column;
  const int columns = Whole ? kPanel : acc.columns;
  U32 offset[kVectors] = {};
  if (f.offset) unroll<kVectors>(SONNX_EACH(v) { offset[v] = offset_at(f, column + v * kLanes); });
  for (int r = 0; r < acc.rows; ++r) {
    const int64_t at = (acc.first_row + r) * f.stride + column;
    Row row, operand = {};
    const auto round = [&]() __attribute__((always_inline)) {
      if constexpr (Rounds) change(row, SONNX_STAGE(x, c) { return round_to(f.rounded, x); });
    };
    unroll<kVectors>(SONNX_EACH(v) {
      const bool used = v * kLanes < columns;
      row[v] = used ? load(static_cast<const float*>(acc.values) + int64_t{r} * kPanel + v * kLanes) : F32{};
    });
    if (f.offset) {
      change(row, SONNX_STAGE(x, c) { return as<F32>(as<U32>(x) + offset[c / kLanes]); });
      if (f.weight_zero) {
        const auto total = static_cast<uint32_t>(acc.row_total[r]);
        change(row, SONNX_STAGE(x, c) { return as<F32>(as<U32>(x) - total * load<U32>(f.weight_zero + column + c)); });
      }
      if (f.output_type == Type::i32) {
        unroll<kVectors>(SONNX_EACH(v) {
          if (v * kLanes < columns)
            store_some(reinterpret_cast<float*>(f.output) + at + v * kLanes, row[v], columns - v * kLanes);
        });
        continue;
      }
      change(row, SONNX_STAGE(x, c) { return to_float(as<I32>(x)); });
    }
    if (f.scale) change(row, SONNX_STAGE(x, c) { return x * load(f.scale + column + c); });
    if (f.round_before_bias) round();
    if (f.bias) change(row, SONNX_STAGE(x, c) { return x + load(f.bias + column + c); });
    round();
    if (f.inner_scale != 0) {
      change(
          row,
          SONNX_STAGE(x, c) { return round_even(clamp(x, splat(f.inner_low), splat(f.inner_high))) * f.inner_scale; });
    }
    if (f.operand) {
      with_activation_type(
          f.operand_type, SONNX_EACH(type) {
            constexpr Type kType = decltype(type)::value;
            change(
                operand, SONNX_STAGE(x, c) {
                  return c < columns ? load_some_as<kType>(f.operand + (at + c) * size_of(kType), columns - c) : x;
                });
          });
      if (f.operand_scale != 0) change(operand, SONNX_STAGE(x, c) { return (x - f.operand_zero) * f.operand_scale; });
      if (!f.operand_multiplies) {
        change(row, SONNX_STAGE(x, c) { return x + operand[c / kLanes]; });
        round();
      }
    }
    activate(f, row);
    if (f.operand_multiplies) {
      round();
      change(row, SONNX_STAGE(x, c) { return x * operand[c / kLanes]; });
    }
    if (f.divisor != 0) change(row, SONNX_STAGE(x, c) { return x / f.divisor; });
    if (f.output_zero != 0) change(row, SONNX_STAGE(x, c) { return round_even(x) + f.output_zero; });
    with_activation_type(
        f.output_type, SONNX_EACH(type) {
          constexpr Type kType = decltype(type)::value;
          unroll<kVectors>(SONNX_EACH(v) {
            const int c = v * kLanes;
            if (c < columns) store_some_as<kType>(f.output + (at + c) * size_of(kType), row[v], columns - c);
          });
        });
  }
}

// The case of every layer of an int8 network, with the same results and no branch in the loop. `Operand` is
// opaque for none. Going stage by stage over a row keeps the long chains of its vectors side by side.
template <Type Operand, bool Clips> void requantize_rows(const Epilogue& given, const Accumulators& acc) {
  constexpr bool kResidual = Operand != Type::opaque;
  const Epilogue f = given;
  const int64_t column = acc.first_column;
  U32 offset[kVectors];
  Row scale, bias;
  unroll<kVectors>(SONNX_EACH(v) {
    offset[v] = offset_at(f, column + v * kLanes);
    scale[v] = load(f.scale + column + v * kLanes);
    bias[v] = f.bias ? load(f.bias + column + v * kLanes) : F32{};
  });
  const F32 divisor = splat(kResidual ? f.divisor : 1), inverse = 1 / divisor, beyond = splat(1024.0F);
  const F32 low = at_most(f.low / divisor, beyond), high = Clips ? at_most(f.high / divisor, beyond) : beyond;
  const uint8_t flip = f.output_type == Type::i8 ? 128 : 0;
  const auto zero = static_cast<int16_t>(saturated(splat(f.output_zero), -128, 255)[0] + flip);
  const float* values = static_cast<const float*>(acc.values);
  for (int64_t r = 0, at = acc.first_row * f.stride + column; r < acc.rows; ++r, at += f.stride, values += kPanel) {
    Row row = {}, operand = {};
    change(row, SONNX_STAGE(x, c) { return to_float(as<I32>(load<U32>(values + c) + offset[c / kLanes])); });
    change(row, SONNX_STAGE(x, c) { return x * scale[c / kLanes] + bias[c / kLanes]; });
    if constexpr (kResidual) {
      change(operand, SONNX_STAGE(x, c) { return load_as<Operand>(f.operand + at + c) - f.operand_zero; });
      change(row, SONNX_STAGE(x, c) { return clamp(x, splat(f.inner_low), splat(f.inner_high)); });
      change(row, SONNX_STAGE(x, c) { return round_even(x) * f.inner_scale; });
      change(row, SONNX_STAGE(x, c) { return x + operand[c / kLanes] * f.operand_scale; });
      change(row, SONNX_STAGE(x, c) { return divided(x, divisor, inverse); });
    }
    change(row, SONNX_STAGE(x, c) { return at_most(Clips ? at_least(x, low) : x, high); });
    store_codes(f.output + at, row, zero, flip);
  }
}

template <Type Operand> void requantize(const Epilogue& f, const Accumulators& acc) {
  (f.activation == Op::clip ? requantize_rows<Operand, true> : requantize_rows<Operand, false>)(f, acc);
}

bool is_byte(Type type) { return type == Type::u8 || type == Type::i8; }

void epilogue(const Epilogue& f, const Accumulators& acc) {
  const bool plain = f.offset && f.scale && !f.weight_zero && (f.activation == Op::copy || f.activation == Op::clip);
  if (plain && acc.columns == kPanel && is_byte(f.output_type) && !f.operand_multiplies) {
    if (!f.operand && f.divisor == 0) return requantize<Type::opaque>(f, acc);
    if (f.operand && is_byte(f.operand_type) && f.inner_scale != 0) {
      return f.operand_type == Type::u8 ? requantize<Type::u8>(f, acc) : requantize<Type::i8>(f, acc);
    }
  }
  if (acc.columns != kPanel) return general_epilogue<false, true>(f, acc);
  return f.rounded == Type::f32 ? general_epilogue<true, false>(f, acc) : general_epilogue<true, true>(f, acc);
}

}  // namespace

void add_epilogue(Kernels& kernels) { kernels.epilogue = epilogue; }

}  // namespace sonnx::SONNX_TARGET
