// One operation, or one conversion, over a run of floats.
#include "kernels/kernels.hpp"
#include "simd/convert.hpp"
#include "simd/math.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

template <Type T> void widen_run(const char* from, int64_t count, int64_t stride, float* to) {
  constexpr int64_t kSize = size_of(T);
  if (stride == 0) {
    const F32 value = splat(load_some_as<T>(from, 1)[0]);
    for (int64_t i = 0; i < count; i += kLanes) store_some(to + i, value, count - i);
  } else if (stride == 1) {
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) store(to + i, load_as<T>(from + i * kSize));
    if (i < count) store_some(to + i, load_some_as<T>(from + i * kSize, count - i), count - i);
  } else {
    for (int64_t i = 0; i < count; i += kLanes) {
      char gathered[sizeof(F32)] = {};
      for (int64_t j = 0; j < least<int64_t>(kLanes, count - i); ++j) {
        std::memcpy(gathered + j * kSize, from + (i + j) * stride * kSize, kSize);
      }
      store_some(to + i, load_as<T>(gathered), count - i);
    }
  }
}

void widen(const char* from, Type type, int64_t rows, int64_t row_stride, int64_t count, int64_t stride, float* to) {
  with_any_type(type, [&](auto known) {
    constexpr Type kType = decltype(known)::value;
    for (int64_t r = 0; r < rows; ++r)
      widen_run<kType>(from + r * row_stride * size_of(kType), count, stride, to + r * count);
  });
}

void narrow(const float* from, int64_t count, Type type, char* to) {
  with_any_type(type, [=](auto known) {
    constexpr Type kType = decltype(known)::value;
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) store_as<kType>(to + i * size_of(kType), load(from + i));
    if (i < count) store_some_as<kType>(to + i * size_of(kType), load_some(from + i, count - i), count - i);
  });
}

void dequantize(const char* from, Type type, int64_t count, Quantization q, float* to) {
  with_type<Type::u8, Type::i8>(type, [=](auto known) {
    constexpr Type kType = decltype(known)::value;
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) store(to + i, (load_as<kType>(from + i) - q.zero) * q.scale);
    if (i < count) store_some(to + i, (load_some_as<kType>(from + i, count - i) - q.zero) * q.scale, count - i);
  });
}

void quantize(const float* from, int64_t count, Quantization q, Type type, char* to) {
  const F32 scale = splat(q.scale), inverse = 1 / scale, beyond = 1024 * scale;
  const uint8_t flip = type == Type::i8 ? 128 : 0;
  const auto zero = static_cast<int16_t>(q.zero + static_cast<float>(flip));
  const auto quotient = [&](F32 x) { return divided(at_most(x > -beyond ? x : -beyond, beyond), scale, inverse); };
  F32 row[kVectors];
  int64_t i = 0;
  for (; i + kPanel <= count; i += kPanel) {
    unroll<kVectors>(SONNX_EACH(v) { row[v] = quotient(load(from + i + v * kLanes)); });
    store_codes(to + i, row, zero, flip);
  }
  if (i == count) return;
  unroll<kVectors>(SONNX_EACH(v) {
    const int64_t at = i + v * kLanes;
    row[v] = at < count ? quotient(load_some(from + at, count - at)) : F32{};
  });
  F32 codes{};  // a panel of bytes is at most a vector
  store_codes(&codes, row, zero, flip);
  copy_short(to + i, &codes, static_cast<int>(count - i));
}

void look_up(const uint8_t* entries, const uint8_t* from, int64_t rows, int64_t stride, int64_t count, uint8_t* to) {
  constexpr int kBytes = sizeof(F32);
  const ByteTable table(entries);
  for (int64_t r = 0; r < rows; ++r, from += stride, to += stride) {
    int64_t i = 0;
    for (; i + kBytes <= count; i += kBytes) table.look_up(from + i, kBytes, to + i);
    if (i < count) table.look_up(from + i, static_cast<int>(count - i), to + i);
  }
}

template <class Function, class... Operands> SONNX_INLINE void each(int64_t count, float* to, Function f,
                                                                    Operands... from) {
  int64_t i = 0;
  for (; i + kPanel <= count; i += kPanel) {
    F32 results[kVectors];
    unroll<kVectors>(SONNX_EACH(v) { results[v] = f(load(from + i + v * kLanes)...); });
    unroll<kVectors>(SONNX_EACH(v) { store(to + i + v * kLanes, results[v]); });
  }
  for (; i < count; i += kLanes) store_some(to + i, f(load_some(from + i, count - i)...), count - i);
}

template <class Function, class... Operands> void each_scalar(int64_t count, float* to, Function f, Operands... from) {
  for (int64_t i = 0; i < count; ++i) to[i] = f(from[i]...);
}

SONNX_INLINE F32 truth(I32 mask) { return mask ? splat(1.0F) : F32{}; }

void map(Op op, const float* a, const float* b, const float* c, int64_t n, float* to) {
  switch (op) {
    case Op::copy: return each(n, to, [](F32 x) { return x; }, a);
    case Op::neg: return each(n, to, [](F32 x) { return -x; }, a);
    case Op::abs: return each(n, to, [](F32 x) { return abs(x); }, a);
    case Op::sqrt: return each(n, to, [](F32 x) { return sqrt(x); }, a);
    case Op::reciprocal: return each(n, to, [](F32 x) { return 1 / x; }, a);
    case Op::exp: return each(n, to, [](F32 x) { return exp(x); }, a);
    case Op::log: return each(n, to, [](F32 x) { return log(x); }, a);
    case Op::expm1: return each(n, to, [](F32 x) { return expm1(x); }, a);
    case Op::sin: return each(n, to, [](F32 x) { return sine<false>(x); }, a);
    case Op::cos: return each(n, to, [](F32 x) { return sine<true>(x); }, a);
    case Op::erf: return each(n, to, [](F32 x) { return erf(x); }, a);
    case Op::tanh: return each(n, to, [](F32 x) { return tanh(x); }, a);
    case Op::sigmoid: return each(n, to, [](F32 x) { return sigmoid(x); }, a);
    case Op::atan: return each(n, to, [](F32 x) { return atan(x); }, a);
    case Op::floor: return each(n, to, [](F32 x) { return floor(x); }, a);
    case Op::round: return each(n, to, [](F32 x) { return round_even(x); }, a);
    case Op::round_f16: return each(n, to, [](F32 x) { return round_to_f16(x); }, a);
    case Op::round_bf16: return each(n, to, [](F32 x) { return round_to_bf16(x); }, a);
    case Op::gelu: return each(n, to, [](F32 x) { return gelu(x); }, a);
    case Op::gelu_slope: return each(n, to, [](F32 x) { return gelu_slope(x); }, a);
    case Op::gelu_tanh: return each(n, to, [](F32 x) { return gelu_tanh(x); }, a);
    case Op::silu: return each(n, to, [](F32 x) { return silu(x); }, a);
    case Op::hard_swish: return each(n, to, [](F32 x) { return hard_swish(x); }, a);
    case Op::add: return each(n, to, [](F32 x, F32 y) { return x + y; }, a, b);
    case Op::sub: return each(n, to, [](F32 x, F32 y) { return x - y; }, a, b);
    case Op::mul: return each(n, to, [](F32 x, F32 y) { return x * y; }, a, b);
    case Op::div: return each(n, to, [](F32 x, F32 y) { return x / y; }, a, b);
    case Op::pow: return each_scalar(n, to, [](float x, float y) { return __builtin_powf(x, y); }, a, b);
    case Op::max: return each(n, to, [](F32 x, F32 y) { return maximum(x, y); }, a, b);
    case Op::min: return each(n, to, [](F32 x, F32 y) { return minimum(x, y); }, a, b);
    case Op::less: return each(n, to, [](F32 x, F32 y) { return truth(x < y); }, a, b);
    case Op::less_equal: return each(n, to, [](F32 x, F32 y) { return truth(x <= y); }, a, b);
    case Op::equal: return each(n, to, [](F32 x, F32 y) { return truth(x == y); }, a, b);
    case Op::prelu: return each(n, to, [](F32 x, F32 slope) { return prelu(x, slope); }, a, b);
    case Op::clip: return each(n, to, [](F32 x, F32 low, F32 high) { return clamp(x, low, high); }, a, b, c);
    case Op::quantize:
      return each(n, to, [](F32 x, F32 scale, F32 zero) { return round_even(x / scale) + zero; }, a, b, c);
    case Op::dequantize: return each(n, to, [](F32 x, F32 scale, F32 zero) { return (x - zero) * scale; }, a, b, c);
    case Op::select: return each(n, to, [](F32 test, F32 x, F32 y) { return test != 0 ? x : y; }, a, b, c);
  }
}

}  // namespace

void add_elementwise(Kernels& kernels) {
  kernels.widen = widen;
  kernels.narrow = narrow;
  kernels.map = map;
  kernels.dequantize = dequantize;
  kernels.quantize = quantize;
  kernels.look_up = look_up;
}

}  // namespace sonnx::SONNX_TARGET
