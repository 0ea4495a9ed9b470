// The gradients of a layer norm or an RMS norm, in one pass over the memory. With n = (x - mean) * inverse, g = dy *
// gain:
//   dx = (g - mean(g) - n mean(g n)) * inverse      dgain = sum(dy n)      dbias = sum(dy)
#include <cmath>

#include "runtime/step.hpp"

namespace sonnx {
namespace {

// The rows are summed in parts that depend on the shape alone, so any number of threads gives the same bits.
constexpr int64_t kFewestRows = 16, kMostParts = 64;

struct RowGradient {
  const Kernels& kernels;
  const float* gain;
  int64_t width;
  bool center;
  float epsilon;

  float mean_of(const float* row) const {
    float sum = 0;
    kernels.reduce_rows(Reduction::sum, row, 1, width, &sum);
    return sum / static_cast<float>(width);
  }

  // `sums` has the rows dgain and dbias, and `space` is as large.
  void operator()(const float* dy, const float* x, float* dx, float* sums, float* space) const {
    float *normal = space, *products = space + width;
    const auto multiply = [&](const float* a, const float* b, float* to) {
      kernels.map(Op::mul, a, b, nullptr, width, to);
      return to;
    };
    const float mean = center ? mean_of(x) : 0;
    for (int64_t i = 0; i < width; ++i) normal[i] = x[i] - mean;
    const float inverse = 1 / std::sqrt(mean_of(multiply(normal, normal, products)) + epsilon);
    for (int64_t i = 0; i < width; ++i) normal[i] *= inverse;
    kernels.map(Op::add, sums, multiply(dy, normal, products), nullptr, width, sums);
    kernels.map(Op::add, sums + width, dy, nullptr, width, sums + width);
    const float projection = mean_of(multiply(products, gain, products));
    const float* scaled = multiply(dy, gain, products);
    const float offset = center ? mean_of(scaled) : 0;
    for (int64_t i = 0; i < width; ++i) dx[i] = (scaled[i] - normal[i] * projection - offset) * inverse;
  }
};

// Inputs: the matrices dy and x, and a gain for each column. Gives dx, and the two rows dgain and dbias.
Step normalize_gradient(const Settings& settings) {
  return [center = settings.flag("center"), epsilon = settings.number("epsilon")](Context& context, Values& v) {
    require(v[0].rank() == 2 && v[0].count() > 0 && v[1].shape == v[0].shape, "two matrices of one shape");
    const int64_t rows = v[0].shape[0], width = v[0].shape[1];
    const Tensor dy = context.float_rows(v[0]), x = context.float_rows(v[1]);
    const Tensor gain = context.dense_floats(v[2].broadcast({width})), dx = context.allocate(Type::f32, x.shape);
    const int64_t parts = std::clamp<int64_t>(rows / kFewestRows, 1, kMostParts);
    const Tensor sums = context.allocate(Type::f32, {parts, 2, width}), total = context.allocate(Type::f32, {2, width});
    const Scratch scratch = context.scratch(2 * width);
    const RowGradient gradient{context.kernels, gain.as<float>(), width, center, epsilon};
    const char* starts[kMostParts];
    context.each(parts, 4 * rows / parts * width, [&](int64_t part, int thread) {
      float* own = sums.as<float>() + part * 2 * width;
      starts[part] = reinterpret_cast<const char*>(own);
      std::fill_n(own, 2 * width, 0);
      for (int64_t r = rows * part / parts; r < rows * (part + 1) / parts; ++r) {
        gradient(dy.as<float>() + r * dy.strides[0], x.as<float>() + r * x.strides[0], dx.as<float>() + r * width, own,
                 scratch.of(thread));
      }
    });
    context.kernels.pool_average({starts, parts, Type::f32, 2 * width, total.data}, {}, 1);
    v.set(dx, 0);
    v.set(total, 1);
  };
}

const StepKind kind{"normalize_gradient", normalize_gradient};

}  // namespace
}  // namespace sonnx
