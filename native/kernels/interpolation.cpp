// Weighted sums of rows and of pixels. Each product and each sum rounds, in the order of the taps.
#include "kernels/interpolation.hpp"

#include "kernels/kernels.hpp"
#include "simd/convert.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

template <Type T> SONNX_INLINE F32 decoded(const char* from, int64_t count, const Coding& coding) {
  const F32 x = load_some_as<T>(from, count);
  return size_of(T) == 1 ? (x - coding.zero) * coding.scale : x;
}

template <Type T> SONNX_INLINE void encode(char* to, F32 x, int64_t count, const Coding& coding) {
  store_some_as<T>(to, size_of(T) == 1 ? round_even(x / coding.scale) + coding.zero : x, count);
}

// Calls `body` with the number of taps, as a constant where it is that of linear interpolation.
template <class Body> SONNX_INLINE void with_taps(int64_t taps, Body body) {
  if (taps == 2) return body(std::integral_constant<int64_t, 2>{});
  body(taps);
}

template <Type T, class Taps> void blend(const Blend b, Taps taps) {
  for (int64_t i = 0; i < b.count; i += kLanes) {
    const auto term = [&](int64_t t) {
      return decoded<T>(b.rows[t] + i * size_of(T), b.count - i, b.coding) * b.weights[t];
    };
    F32 sum = term(0);
    for (int64_t t = 1; t < taps; ++t) sum += term(t);
    store_some(b.to + i, sum, b.count - i);
  }
}

// Lanes are channels.
template <Type T, class Taps> void resample_pixels(const Resampling r, Taps taps) {
  for (int64_t p = 0; p < r.pixels; ++p) {
    const int64_t* offsets = r.offsets + p * taps;
    const float* weights = r.weights + p * taps;
    for (int64_t c = 0; c < r.channels; c += kLanes) {
      const auto term = [&](int64_t t) { return load_some(r.from + offsets[t] + c, r.channels - c) * weights[t]; };
      F32 sum = term(0);
      for (int64_t t = 1; t < taps; ++t) sum += term(t);
      encode<T>(r.to + (p * r.channels + c) * size_of(T), sum, r.channels - c, r.coding);
    }
  }
}

// With one channel, the sums are scalar, and only their stores are vectors.
template <Type T, class Taps> void resample_elements(const Resampling r, Taps taps) {
  constexpr int64_t kRun = 256;
  float sums[kRun];
  for (int64_t first = 0; first < r.pixels; first += kRun) {
    const int64_t count = least(kRun, r.pixels - first);
    for (int64_t p = 0, at = first * taps; p < count; ++p, at += taps) {
      float sum = r.from[r.offsets[at]] * r.weights[at];
      for (int64_t t = 1; t < taps; ++t) sum += r.from[r.offsets[at + t]] * r.weights[at + t];
      sums[p] = sum;
    }
    for (int64_t p = 0; p < count; p += kLanes)
      encode<T>(r.to + (first + p) * size_of(T), load_some(sums + p, count - p), count - p, r.coding);
  }
}

void blend_rows(const Blend& b) {
  with_activation_type(
      b.coding.type, [&](auto type) { with_taps(b.taps, [&](auto taps) { blend<decltype(type)::value>(b, taps); }); });
}

void resample_row(const Resampling& r) {
  with_activation_type(r.coding.type, [&](auto type) {
    constexpr Type kType = decltype(type)::value;
    with_taps(r.taps, [&](auto taps) {
      r.channels == 1 ? resample_elements<kType>(r, taps) : resample_pixels<kType>(r, taps);
    });
  });
}

}  // namespace

void add_interpolation(Kernels& kernels) {
  kernels.blend_rows = blend_rows;
  kernels.resample_row = resample_row;
}

}  // namespace sonnx::SONNX_TARGET
