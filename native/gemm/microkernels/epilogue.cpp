// From a tile of accumulators to stored results, in one pass.
// Each operation rounds on its own, so that results are the same on every path and every target.
#include "gemm/epilogue.hpp"

#include "simd/convert.hpp"
#include "simd/math.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

using Source = EpilogueOp::Source;

// row[v] = stage(row[v], v). Going stage by stage over a row keeps the long chains of its vectors side by side.
template <int Vectors, class Stage> SONNX_INLINE void change(F32 (&row)[Vectors], Stage stage) {
  unroll<Vectors>(SONNX_EACH(v) { row[v] = stage(row[v], v); });
}
#define SONNX_STAGE(x, v) [&]([[maybe_unused]] F32 x, [[maybe_unused]] int v) __attribute__((always_inline))

bool is_byte(Type type) { return type == Type::u8 || type == Type::i8; }

SONNX_INLINE U32 offset_at(const Epilogue& e, int64_t column) {
  return load<U32>(e.offset + column) - static_cast<uint32_t>(e.input_zero) * load<U32>(e.column_total + column);
}

// Walks the rows of a tile. It holds copies, which stores to the output cannot alias.
// Arrays by column are padded to a whole panel; the operand and the output are not.
// It takes `Rows` rows at a time, and numbers their vectors end to end.
template <int Vectors, int Rows = 1> class RowCursor {
 public:
  using Row = F32[Rows * Vectors];

  RowCursor(const Epilogue& e, const Accumulators& acc)
      : values_(static_cast<const float*>(acc.values)),
        output_(e.output + (acc.first_row * e.stride + acc.first_column) * size_of(e.output_type)),
        operand_(e.operand),
        operand_at_(acc.first_row * e.operand_stride + acc.first_column),
        output_step_(acc.row_step * e.stride * size_of(e.output_type)),
        operand_step_(acc.row_step * e.operand_stride),
        left_(acc.rows),
        columns_(acc.columns) {}

  SONNX_INLINE bool has_row() const { return left_ >= Rows; }
  SONNX_INLINE void next() {
    left_ -= Rows;
    values_ += int64_t{Rows} * kPanel;
    output_ += Rows * output_step_;
    operand_at_ += Rows * operand_step_;
  }

  SONNX_INLINE F32 value(int i) const { return load(values_ + i / Vectors * kPanel + i % Vectors * kLanes); }
  template <Type T> SONNX_INLINE F32 operand(int i) const {
    const int64_t at = operand_at_ + i / Vectors * operand_step_ + i % Vectors * kLanes;
    return load_some_as<T>(operand_ + at * size_of(T), lanes(i % Vectors));
  }
  template <Type T> SONNX_INLINE void store_row(const Row& row) const {
    unroll<Rows * Vectors>(SONNX_EACH(i) {
      store_some_as<T>(output_ + i / Vectors * output_step_ + i % Vectors * kLanes * size_of(T), row[i],
                       lanes(i % Vectors));
    });
  }
  SONNX_INLINE void store_bytes(const Row& row, int16_t zero, uint8_t flip) const {
    F32 whole[kVectors], codes{};  // a panel of bytes is at most a vector
    unroll<kVectors>(SONNX_EACH(v) { whole[v] = row[v % Vectors]; });
    if (Vectors == kVectors && columns_ == kPanel) return store_codes(output_, whole, zero, flip);
    store_codes(&codes, whole, zero, flip);
    if (lanes(Vectors - 1) < kLanes) return copy_short(output_, &codes, columns_);
    std::memcpy(output_, &codes, size_t{Vectors} * kLanes);
  }

 private:
  SONNX_INLINE int lanes(int v) const { return v + 1 < Vectors ? kLanes : columns_ - v * kLanes; }

  const float* values_;
  char* output_;
  const char* operand_;
  int64_t operand_at_, output_step_, operand_step_;
  int left_, columns_;
};

// `c` is null for a number.
template <int Vectors>
SONNX_INLINE void apply(const Epilogue& e, const EpilogueOp& op, F32 (&row)[Vectors], const F32 (&b)[Vectors],
                        const float* c) {
  switch (c ? Op::select : op.op) {  // `select` stands for any operation of three vectors, which `map` computes
    case Op::copy: return change(row, SONNX_STAGE(x, v) { return b[v]; });
    case Op::add: return change(row, SONNX_STAGE(x, v) { return x + b[v]; });
    case Op::mul: return change(row, SONNX_STAGE(x, v) { return x * b[v]; });
    case Op::prelu: return change(row, SONNX_STAGE(x, v) { return prelu(x, b[v]); });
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
  float arguments[3][Vectors * kLanes];
  unroll<Vectors>(SONNX_EACH(v) {
    store(arguments[0] + v * kLanes, row[v]);
    store(arguments[1] + v * kLanes, b[v]);
    store(arguments[2] + v * kLanes, splat(op.c));
  });
  e.kernels->map(op.op, arguments[0], arguments[1], c ? c : arguments[2], Vectors * kLanes, arguments[0]);
  change(row, SONNX_STAGE(x, v) { return load(arguments[0] + v * kLanes); });
}

// Any list, on whole groups of `Rows` rows.
template <int Vectors, int Rows> void interpret_groups(const Epilogue& e, const Accumulators& acc) {
  constexpr int kCount = Rows * Vectors;
  const int64_t column = acc.first_column;
  U32 offset[Vectors] = {};
  if (e.offset) unroll<Vectors>(SONNX_EACH(v) { offset[v] = offset_at(e, column + v * kLanes); });
  float kept[Epilogue::kMostOps][kCount * kLanes];
  for (RowCursor<Vectors, Rows> at(e, acc); at.has_row(); at.next()) {
    F32 row[kCount] = {};
    change(row, SONNX_STAGE(x, v) { return at.value(v); });
    if (e.offset) {
      change(row, SONNX_STAGE(x, v) { return as<F32>(as<U32>(x) + offset[v % Vectors]); });
      if (e.output_type == Type::i32) {
        at.template store_row<Type::f32>(row);  // the bits as they are
        continue;
      }
      change(row, SONNX_STAGE(x, v) { return to_float(as<I32>(x)); });
    }
    for (int i = 0; i < e.op_count; ++i) {
      const EpilogueOp& op = e.ops[i];
      if (op.keeps_x) unroll<kCount>(SONNX_EACH(v) { store(kept[i] + v * kLanes, row[v]); });
      F32 b[kCount] = {};
      if (op.source == Source::number) {
        change(b, SONNX_STAGE(x, v) { return splat(op.b); });
      } else if (op.source == Source::operand) {
        with_activation_type(e.operand_type, [&](auto type) __attribute__((always_inline)) {
          constexpr Type kType = decltype(type)::value;
          change(b, SONNX_STAGE(x, v) { return at.template operand<kType>(v); });
          if constexpr (size_of(kType) == 1)
            change(b, SONNX_STAGE(x, v) { return (x - e.operand_zero) * e.operand_scale; });
        });
      } else if (op.column) {
        change(b, SONNX_STAGE(x, v) { return load(op.column + column + v % Vectors * kLanes); });
      } else {
        change(b, SONNX_STAGE(x, v) { return load(kept[op.position] + v * kLanes); });
      }
      apply(e, op, row, b, op.c_position < 0 ? nullptr : kept[op.c_position]);
    }
    with_activation_type(e.output_type, [&](auto type) __attribute__((always_inline)) {
      at.template store_row<decltype(type)::value>(row);
    });
  }
}

// Two vectors are too little work for each turn of the interpreter, so short rows go three at a time.
template <int Vectors> void interpret(const Epilogue& e, const Accumulators& acc) {
  Accumulators rest = acc;
  if constexpr (Vectors == 2) {
    interpret_groups<Vectors, 3>(e, acc);
    const int done = acc.rows / 3 * 3;
    rest.values = static_cast<float*>(acc.values) + int64_t{done} * kPanel;
    rest.first_row += done * acc.row_step;
    rest.rows -= done;
  }
  if (rest.rows) interpret_groups<Vectors, 1>(e, rest);
}

// Layers with float32 results: a scale, a bias, a residual and a clip.
template <int Vectors, bool Integers, bool Residual> void float_rows(const Epilogue& e, const Accumulators& acc) {
  const CommonEpilogue& common = e.common;
  const int64_t column = acc.first_column;
  U32 offset[Vectors] = {};
  if constexpr (Integers) unroll<Vectors>(SONNX_EACH(v) { offset[v] = offset_at(e, column + v * kLanes); });
  F32 scale[Vectors] = {}, bias[Vectors] = {};
  change(scale, SONNX_STAGE(x, v) { return common.scale ? load(common.scale + column + v * kLanes) : splat(1.0F); });
  change(bias, SONNX_STAGE(x, v) { return common.bias ? load(common.bias + column + v * kLanes) : splat(-0.0F); });
  const bool scales = Integers || common.scale, clips = common.clips;
  const F32 low = splat(common.low), high = splat(common.high);
  for (RowCursor<Vectors> at(e, acc); at.has_row(); at.next()) {
    F32 row[Vectors] = {};
    change(row, SONNX_STAGE(x, v) { return at.value(v); });
    if constexpr (Integers) change(row, SONNX_STAGE(x, v) { return to_float(as<I32>(as<U32>(x) + offset[v])); });
    if (scales) change(row, SONNX_STAGE(x, v) { return x * scale[v]; });
    change(row, SONNX_STAGE(x, v) { return x + bias[v]; });
    if constexpr (Residual) change(row, SONNX_STAGE(x, v) { return x + at.template operand<Type::f32>(v); });
    if (clips) change(row, SONNX_STAGE(x, v) { return clamp(x, low, high); });
    at.template store_row<Type::f32>(row);
  }
}

// The layers of an int8 network. `Operand` is opaque for those with no residual, and then the divisor is 1.
template <int Vectors, Type Operand> void requantize_rows(const Epilogue& e, const Accumulators& acc) {
  constexpr bool kResidual = Operand != Type::opaque;
  const CommonEpilogue common = e.common;
  const int64_t column = acc.first_column;
  U32 offset[Vectors];
  F32 scale[Vectors], bias[Vectors];
  unroll<Vectors>(SONNX_EACH(v) {
    offset[v] = offset_at(e, column + v * kLanes);
    scale[v] = load(common.scale + column + v * kLanes);
    bias[v] = common.bias ? load(common.bias + column + v * kLanes) : F32{};
  });
  // The clip comes after the division here, and keeps values in the range that `store_codes` takes.
  const F32 divisor = splat(kResidual ? common.divisor : 1), inverse = kResidual ? 1 / divisor : divisor;
  const F32 beyond = splat(1024.0F);
  const auto bound = [&](float limit) { return at_most(splat(kResidual ? limit / common.divisor : limit), beyond); };
  const F32 low = bound(common.low), high = common.clips ? bound(common.high) : beyond;
  const uint8_t flip = e.output_type == Type::i8 ? 128 : 0;
  const auto zero = static_cast<int16_t>(saturated(splat(common.zero), -128, 255)[0] + flip);
  const float operand_zero = e.operand_zero, operand_scale = e.operand_scale;
  for (RowCursor<Vectors> at(e, acc); at.has_row(); at.next()) {
    F32 row[Vectors] = {}, operand[Vectors] = {};
    change(row, SONNX_STAGE(x, v) { return to_float(as<I32>(as<U32>(at.value(v)) + offset[v])); });
    change(row, SONNX_STAGE(x, v) { return x * scale[v] + bias[v]; });
    if constexpr (kResidual) {
      change(operand, SONNX_STAGE(x, v) { return at.template operand<Operand>(v) - operand_zero; });
      change(row, SONNX_STAGE(x, v) { return clamp(x, splat(common.inner_low), splat(common.inner_high)); });
      change(row, SONNX_STAGE(x, v) { return round_even(x) * common.inner_scale; });
      change(row, SONNX_STAGE(x, v) { return x + operand[v] * operand_scale; });
      change(row, SONNX_STAGE(x, v) { return divided(x, divisor, inverse); });
    }
    if (common.clips) change(row, SONNX_STAGE(x, v) { return at_least(x, low); });
    change(row, SONNX_STAGE(x, v) { return at_most(x, high); });
    at.store_bytes(row, zero, flip);
  }
}

using Path = void (*)(const Epilogue&, const Accumulators&);

template <int Vectors> Path path_of(const Epilogue& e) {
  const CommonEpilogue& common = e.common;
  if (!common.matches) return interpret<Vectors>;
  if (is_common_in_floats(e)) {
    if (!common.adds_operand) return e.offset ? float_rows<Vectors, true, false> : float_rows<Vectors, false, false>;
    return e.offset ? float_rows<Vectors, true, true> : float_rows<Vectors, false, true>;
  }
  if (e.offset && common.scale && common.quantizes && is_byte(e.output_type)) {
    if (!common.adds_operand && !common.requantizes && common.divisor == 1)
      return requantize_rows<Vectors, Type::opaque>;
    if (common.adds_operand && common.requantizes && is_byte(e.operand_type))
      return e.operand_type == Type::u8 ? requantize_rows<Vectors, Type::u8> : requantize_rows<Vectors, Type::i8>;
  }
  return interpret<Vectors>;
}

void subtract_weight_zeros(const Epilogue& e, const Accumulators& given) {
  const Accumulators acc = given;
  for (int c = 0; c < acc.columns; c += kLanes) {
    const U32 zeros = load<U32>(e.weight_zero + acc.first_column + c);
    uint32_t* sums = static_cast<uint32_t*>(acc.values) + c;
    for (int r = 0; r < acc.rows; ++r, sums += kPanel)
      store(sums, load<U32>(sums) - static_cast<uint32_t>(acc.row_total[r]) * zeros);
  }
}

void epilogue(const Epilogue& e, const Accumulators& acc) {
  if (e.weight_zero) subtract_weight_zeros(e, acc);
  with_constant<kVectors>((acc.columns + kLanes - 1) / kLanes,
                          [&](auto vectors) { path_of<decltype(vectors)::value>(e)(e, acc); });
  if (!e.table) return;
  auto* bytes = reinterpret_cast<uint8_t*>(e.output) + acc.first_row * e.stride + acc.first_column;
  e.kernels->look_up(e.table, bytes, acc.rows, acc.row_step * e.stride, acc.columns, bytes);
}

}  // namespace

void add_epilogue(Kernels& kernels) { kernels.epilogue = epilogue; }

}  // namespace sonnx::SONNX_TARGET
