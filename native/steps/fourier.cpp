// STFT and DFT, by a mixed-radix FFT in Stockham's order. The lanes of a vector are separate frames.
// It works in float64, since a quiet bin beside a loud one would drown in float32's rounding.
#include <cmath>

#include "runtime/step.hpp"

namespace sonnx {
namespace {

constexpr int kFrames = 2;
using Lanes = double __attribute__((vector_size(8 * kFrames)));

struct Complex {
  Lanes re, im;
};
struct Root {
  double re, im;
};

Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
Complex operator*(Complex a, Root w) { return {a.re * w.re - a.im * w.im, a.re * w.im + a.im * w.re}; }

class Fft {
 public:
  explicit Fft(int64_t size) : size_(size) {
    constexpr int64_t kLargestRadix = 128;  // a stage costs that many products for each point
    int64_t rest = size;
    for (int64_t radix = 2; radix <= kLargestRadix; ++radix) {
      for (; rest % radix == 0; rest /= radix) radices_.push_back(radix);
    }
    require(rest == 1, "a length with no prime factor above 128");
    // Quarter turns are exact, so that the first and the middle bin of a real signal are real.
    roots_.resize(size);
    for (int64_t i = 0; i < size; ++i) {
      const double angle = 2 * M_PI * static_cast<double>(i) / static_cast<double>(size);
      const auto rounded = [&](double x) { return 4 * i % size ? x : std::round(x); };
      roots_[i] = {rounded(std::cos(angle)), rounded(-std::sin(angle))};
    }
  }

  // Overwrites both, and returns the one that holds the result.
  const Complex* operator()(Complex* x, Complex* y) const {
    int64_t stride = 1;
    for (const int64_t radix : radices_) {
      stage(radix, stride, x, y);
      std::swap(x, y);
      stride *= radix;
    }
    return x;
  }

 private:
  // y[j][k][q] = root^(j k stride) * the sum over r of x[r][j][q] * root^(r k part)
  void stage(int64_t radix, int64_t stride, const Complex* x, Complex* y) const {
    const int64_t part = size_ / radix;
    for (int64_t at = 0; at < part; at += stride) {
      for (int64_t q = 0; q < stride; ++q) {
        const Complex* from = x + at + q;
        Complex* to = y + at * radix + q;
        if (radix == 2) {
          to[0] = from[0] + from[part];
          to[stride] = (from[0] - from[part]) * roots_[at];
          continue;
        }
        for (int64_t k = 0; k < radix; ++k) {
          Complex sum = from[0];
          for (int64_t r = 1, turn = k * part; r < radix; ++r) {
            sum = sum + from[r * part] * roots_[turn];
            turn += k * part - (turn + k * part >= size_ ? size_ : 0);
          }
          to[k * stride] = sum * roots_[at * k];
        }
      }
    }
  }

  int64_t size_;
  std::vector<int64_t> radices_;
  std::vector<Root> roots_;
};

// Float32 frames [..., point, 1 or 2] of any strides are cut or padded to `size`, and become [..., bins, 2].
Tensor transformed(Context& context, const Tensor& frames, const float* window, int64_t size, bool onesided) {
  require(size > 0 && size < kTooLarge, "a positive length");
  require(frames.shape[-1] == 1 || frames.shape[-1] == 2, "real or complex numbers");
  const Dims outer = frames.shape.part(0, frames.rank() - 2);
  const int64_t bins = onesided ? size / 2 + 1 : size, count = outer.product(),
                given = std::min(size, frames.shape[-2]);
  Tensor y = context.allocate(Type::f32, outer + Dims{bins, 2});
  const Scratch scratch = context.scratch(times(size, 2 * int64_t{sizeof(Complex) / 4}));
  const Fft fft(size);
  const int64_t step = frames.strides[-2], to_imaginary = frames.strides[-1];
  const bool is_complex = frames.shape[-1] == 2;
  context.each(divide_up(count, kFrames), 64 * size, [&](int64_t task, int thread) {
    auto* points = reinterpret_cast<Complex*>(scratch.of(thread));
    const int64_t first = task * kFrames, lanes = std::min<int64_t>(kFrames, count - first);
    std::fill_n(points, size, Complex{});
    for (int lane = 0; lane < lanes; ++lane) {
      const float* from = frames.as<float>() + offset_of(first + lane, outer, frames.strides);
      for (int64_t i = 0; i < given; ++i) {
        const float weight = window ? window[i] : 1;
        points[i].re[lane] = from[i * step] * weight;
        if (is_complex) points[i].im[lane] = from[i * step + to_imaginary] * weight;
      }
    }
    const Complex* spectrum = fft(points, points + size);
    for (int64_t i = 0; i < bins; ++i) {
      const Complex& bin = spectrum[i];
      for (int lane = 0; lane < lanes; ++lane) {
        float* to = y.as<float>() + ((first + lane) * bins + i) * 2;
        to[0] = static_cast<float>(bin.re[lane]);
        to[1] = static_cast<float>(bin.im[lane]);
      }
    }
  });
  return y;
}

int64_t number_or(const Values& v, int i, int64_t otherwise) {
  require(!v.has(i) || v[i].count() == 1, "one integer");
  return v.has(i) ? v[i].integer(0) : otherwise;
}

// Inputs: the signal, the step, and optionally the window and the length of a frame.
Step stft(const Settings& settings) {
  return [onesided = settings.flag("onesided")](Context& context, Values& v) {
    require(is_float(v[0].type) && (v[0].rank() == 2 || v[0].rank() == 3), "a batch of signals");
    const Tensor x = context.floats(v[0].rank() == 3 ? v[0] : context.reshaped(v[0], v[0].shape + Dims{1}));
    const Tensor window = v.has(2) ? context.dense_floats(v[2]) : Tensor{};
    const int64_t step = number_or(v, 1, 0), size = number_or(v, 3, v.has(2) ? window.count() : x.shape[1]);
    require(step > 0 && size > 0 && size <= x.shape[1], "frames within the signal");
    require(!v.has(2) || window.shape == Dims{size}, "a window as long as a frame");
    const Tensor frames{x.type,
                        {x.shape[0], (x.shape[1] - size) / step + 1, size, x.shape[2]},
                        {x.strides[0], times(step, x.strides[1]), x.strides[1], x.strides[2]},
                        x.data,
                        x.storage};
    v.set(context.narrowed(transformed(context, frames, window.as<float>(), size, onesided), v[0].type));
  };
}

// The forward transform. Inputs: x, and optionally the length and the axis.
Step dft(const Settings& settings) {
  return [onesided = settings.flag("onesided")](Context& context, Values& v) {
    const int axis = v[0].axis(number_or(v, 2, -2));
    require(is_float(v[0].type) && axis < v[0].rank() - 1, "floats, and an axis before the last");
    require(!onesided || v[0].shape[-1] == 1, "a real signal for one side");
    Dims swap = Dims::counting(v[0].rank());
    std::swap(swap[axis], swap[-2]);
    const Tensor y =
        transformed(context, context.floats(v[0]).permuted(swap), nullptr, number_or(v, 1, v[0].shape[axis]), onesided);
    v.set(context.narrowed(y, v[0].type).permuted(swap));
  };
}

const StepKind kinds[] = {{"stft", stft}, {"dft", dft}};

}  // namespace
}  // namespace sonnx
