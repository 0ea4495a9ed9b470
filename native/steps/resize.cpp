// Resize, in whichever layout its input has. The innermost axis that changes divides the tensor into rows of pixels:
//   [outer axes] [pixels] [channels]
// A row of the output is a weighted sum of input rows, resampled along its pixels. `ops/resize.py` has the formulas.
#include <cmath>
#include <cstring>

#include "kernels/interpolation.hpp"
#include "runtime/step.hpp"
#include "steps/interpolation.hpp"

namespace sonnx {
namespace {

enum class Coordinates : uint8_t { half_pixel, symmetric, pytorch, for_nearest, asymmetric, align_corners };
enum class Rounding : uint8_t { prefer_floor, prefer_ceil, floor, ceil };
enum class Policy : uint8_t { stretch, not_larger, not_smaller };

// A ratio of sizes is kept exact, and a given scale is float32: either way, ties stay ties.
struct Axis {
  int64_t before, after;
  float given_scale = 0;
  int64_t numerator = 1, denominator = 1;

  double scale() const {
    return given_scale > 0 ? given_scale : static_cast<double>(numerator) / static_cast<double>(denominator);
  }
  double unscaled(double at) const {
    if (given_scale > 0) return static_cast<float>(at) / given_scale;
    return at * static_cast<double>(denominator) / static_cast<double>(numerator);
  }
  bool changes() const { return before != after || scale() != 1; }
};

// Along one axis, output i is the sum over t of weights[i][t] * x[offsets[i][t]].
struct Taps {
  int64_t count = 1;
  std::vector<int64_t> offsets;
  std::vector<float> weights;
};

template <class Word> void pick_words(const char* from, const Taps& taps, char* to) {
  auto* target = reinterpret_cast<Word*>(to);
  for (const int64_t offset : taps.offsets) *target++ = reinterpret_cast<const Word*>(from)[offset];
}

void pick_pixels(const char* from, const Taps& taps, int64_t channels, int64_t size, char* to) {
  if (channels == 1 && size == 4) return pick_words<uint32_t>(from, taps, to);
  if (channels == 1 && size == 1) return pick_words<uint8_t>(from, taps, to);
  for (const int64_t offset : taps.offsets) {
    std::memcpy(to, from + offset * size, channels * size);
    to += channels * size;
  }
}

// Inputs: x, and the scales or the sizes. With "input_scale" and "input_zero", bytes are dequantized first. With
// "output_scale", "output_zero" and "output_type", the result is quantized.
class Resize {
 public:
  explicit Resize(const Settings& settings)
      : axes_(settings.integers("axes")),
        reach_(reach_of(settings)),
        coordinates_(one_of<Coordinates>(settings, "coordinates",
                                         {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel",
                                          "tf_half_pixel_for_nn", "asymmetric", "align_corners"})),
        rounding_(one_of<Rounding>(settings, "rounding", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"})),
        policy_(one_of<Policy>(settings, "policy", {"stretch", "not_larger", "not_smaller"})),
        antialias_(settings.flag("antialias")),
        exclude_outside_(settings.flag("exclude_outside")),
        dequantizes_(settings.has("input_scale")),
        quantizes_(settings.has("output_scale")),
        cubic_a_(settings.number("cubic_a", -0.75F)),
        input_{Type::opaque, settings.number("input_scale", 1), settings.number("input_zero")},
        output_{settings.type("output_type"), settings.number("output_scale", 1), settings.number("output_zero")} {
    require(quantizes_ ? is_byte(output_.type) : !dequantizes_, "bytes out where they are quantized");
  }

  void operator()(Context& context, Values& v) const {
    const bool only_picks = reach_ == 0 && !quantizes_;
    require(only_picks || is_float(v[0].type) || is_byte(v[0].type), "floats or bytes");
    require(!quantizes_ || (dequantizes_ ? is_byte(v[0].type) : v[0].type == Type::f32),
            "bytes or float32 to quantize");
    const std::vector<Axis> axes = axes_of(context, v);
    Dims shape;
    for (const Axis& axis : axes) shape.push(axis.after);
    if (!quantizes_ && std::none_of(axes.begin(), axes.end(), [](const Axis& axis) { return axis.changes(); }))
      return v.set(v[0]);
    const Dims order = v[0].memory_order();
    const Tensor y = context.allocate(quantizes_ ? output_.type : v[0].type, shape, order);
    if (y.count() == 0) return v.set(y);
    require(v[0].count() > 0, "an input that is not empty");
    const Tensor x = context.dense(v[0].permuted(order));
    int last = x.rank() - 1;
    while (last > 0 && !axes[order[last]].changes()) --last;
    const Dims strides = dense_strides(x.shape, Dims::counting(x.rank()));
    std::vector<Taps> taps;
    for (int i = 0; i <= last; ++i) taps.push_back(taps_of(axes[order[i]], strides[i]));
    only_picks ? pick(context, x, taps, y.permuted(order)) : interpolate(context, x, taps, y.permuted(order));
    v.set(y);
  }

 private:
  std::vector<Axis> axes_of(Context& context, const Values& v) const {
    const Tensor& x = v[0];
    const bool has_scales = v.has(1) && v[1].count() > 0, has_sizes = v.has(2) && v[2].count() > 0;
    require(has_scales != has_sizes, "either scales or sizes");
    const Tensor given = context.dense(v[has_scales ? 1 : 2]);
    const Dims chosen = axes_.size() ? axes_ : Dims::counting(x.rank());
    require(given.shape == Dims{chosen.size()} && (has_sizes || given.type == Type::f32), "a number for each axis");
    std::vector<Axis> axes;
    for (const int64_t size : x.shape) axes.push_back({size, size});
    Dims seen = Dims::filled(x.rank(), 0);
    for (int i = 0; i < chosen.size(); ++i) {
      require(seen[x.axis(chosen[i])]++ == 0, "distinct axes");
      Axis& axis = axes[x.axis(chosen[i])];
      if (has_scales) {
        axis.given_scale = given.as<float>()[i];
        require(axis.given_scale > 0, "positive scales");
        axis.after = size_from(axis.given_scale * static_cast<float>(axis.before));
      } else {
        axis.after = given.integer(i);
        require(axis.after >= 0 && axis.after < kTooLarge && axis.before > 0, "ordinary sizes");
        axis.numerator = axis.after;
        axis.denominator = axis.before;
      }
    }
    if (has_sizes && policy_ != Policy::stretch) keep_aspect_ratio(x, chosen, axes);
    return axes;
  }

  static int64_t size_from(double size) {
    require(size < static_cast<double>(kTooLarge), "a size that fits in memory");
    return static_cast<int64_t>(size);
  }

  void keep_aspect_ratio(const Tensor& x, const Dims& chosen, std::vector<Axis>& axes) const {
    Axis best = axes[x.axis(chosen[0])];
    for (const int64_t i : chosen) {
      const Axis& axis = axes[x.axis(i)];
      if (policy_ == Policy::not_larger ? axis.scale() < best.scale() : axis.scale() > best.scale()) best = axis;
    }
    for (const int64_t i : chosen) {
      Axis& axis = axes[x.axis(i)];
      axis = {axis.before, (2 * times(best.after, axis.before) + best.before) / (2 * best.before), 0, best.after,
              best.before};
    }
  }

  // Where an output position lies in the input.
  double source_of(const Axis& axis, double at) const {
    const auto last = static_cast<double>(axis.before - 1), after = static_cast<double>(axis.after);
    switch (coordinates_) {
      case Coordinates::symmetric: return axis.unscaled(at + (1 - after) / 2) + last / 2;
      case Coordinates::for_nearest: return axis.unscaled(at + 0.5);
      case Coordinates::asymmetric: return axis.unscaled(at);
      case Coordinates::align_corners: return axis.after > 1 ? at * last / (after - 1) : 0;
      default: return coordinates_ == Coordinates::pytorch && axis.after == 1 ? 0 : axis.unscaled(at + 0.5) - 0.5;
    }
  }

  double nearest(double at) const {
    switch (rounding_) {
      case Rounding::prefer_floor: return std::ceil(at - 0.5);
      case Rounding::prefer_ceil: return std::floor(at + 0.5);
      default: return rounding_ == Rounding::floor ? std::floor(at) : std::ceil(at);
    }
  }

  Taps taps_of(const Axis& axis, int64_t stride) const {
    const double squeeze = antialias_ ? std::min(axis.scale(), 1.0) : 1, last = static_cast<double>(axis.before - 1);
    const int64_t radius = axis.changes() ? size_from(std::ceil(reach_ / squeeze)) : 0;
    Taps taps{std::max<int64_t>(2 * radius, 1), {}, {}};
    taps.offsets.reserve(times(axis.after, taps.count));
    taps.weights.reserve(taps.offsets.capacity());
    const auto add = [&](double index, double weight) {
      taps.offsets.push_back(static_cast<int64_t>(std::clamp(index, 0.0, last)) * stride);
      taps.weights.push_back(static_cast<float>(weight));
    };
    std::vector<double> weights(taps.count);
    for (int64_t i = 0; i < axis.after; ++i) {
      const auto position = static_cast<double>(i);
      const double at = axis.changes() ? source_of(axis, position) : position;
      if (radius == 0) {
        add(nearest(at), 1);
        continue;
      }
      const double first = std::floor(at) + static_cast<double>(1 - radius);
      double total = 0;
      for (int64_t t = 0; t < taps.count; ++t) {
        const double index = first + static_cast<double>(t);
        const bool counts = !exclude_outside_ || (index >= 0 && index <= last);
        total += weights[t] = counts ? weight_at((index - at) * squeeze, reach_, double{cubic_a_}) : 0;
      }
      for (int64_t t = 0; t < taps.count; ++t) add(first + static_cast<double>(t), weights[t] / total);
    }
    return taps;
  }

  // In this and the next, x and y are dense.
  static void pick(Context& context, const Tensor& x, const std::vector<Taps>& taps, const Tensor& y) {
    const int last = static_cast<int>(taps.size()) - 1;
    const int64_t rows = y.shape.part(0, last).product(), length = y.count() / rows, size = size_of(y.type);
    context.ranges(rows, length * size / 4 + 8, [&](int64_t first, int64_t end, int) {
      for (int64_t row = first, previous = -1; row < end; ++row) {
        int64_t offset = 0, rest = row;
        for (int i = last - 1; i >= 0; rest /= y.shape[i--]) offset += taps[i].offsets[rest % y.shape[i]];
        if (offset == previous) {
          std::memcpy(y.at(row * length), y.at((row - 1) * length), length * size);
        } else {
          pick_pixels(x.at(previous = offset), taps[last], length / y.shape[last], size, y.at(row * length));
        }
      }
    });
  }

  void interpolate(Context& context, const Tensor& x, const std::vector<Taps>& taps, const Tensor& y) const {
    const int last = static_cast<int>(taps.size()) - 1;
    const int64_t rows = y.shape.part(0, last).product(), length = y.count() / rows, channels = length / y.shape[last];
    int64_t sources = 1;
    for (int i = 0; i < last; ++i) sources = times(sources, taps[i].count);
    const int64_t width = x.shape[last] * channels;
    const Scratch lines = context.scratch(width), all_weights = context.scratch(sources),
                  all_rows = context.scratch(2 * sources);
    const Coding input{x.type, input_.scale, input_.zero}, output{y.type, output_.scale, output_.zero};
    context.each(rows, length + width + 16, [&](int64_t row, int thread) {
      auto* starts = reinterpret_cast<const char**>(all_rows.of(thread));
      float* weights = all_weights.of(thread);
      starts[0] = x.data;
      weights[0] = 1;
      for (int64_t i = last - 1, rest = row, count = 1; i >= 0; count *= taps[i].count, rest /= y.shape[i--]) {
        const int64_t at = rest % y.shape[i] * taps[i].count;
        combine_taps(&taps[i].offsets[at], &taps[i].weights[at], taps[i].count, size_of(x.type), starts, weights,
                     count);
      }
      const bool in_place = sources == 1 && x.type == Type::f32;
      if (!in_place) context.kernels.blend_rows({starts, weights, sources, width, input, lines.of(thread)});
      context.kernels.resample_row({in_place ? reinterpret_cast<const float*>(starts[0]) : lines.of(thread),
                                    taps[last].offsets.data(), taps[last].weights.data(), taps[last].count,
                                    y.shape[last], channels, output, y.at(row * length)});
    });
  }

  Dims axes_;
  int reach_;
  Coordinates coordinates_;
  Rounding rounding_;
  Policy policy_;
  bool antialias_, exclude_outside_, dequantizes_, quantizes_;
  float cubic_a_;
  Coding input_, output_;
};

const StepKind kind{"resize", [](const Settings& settings) -> Step { return Resize(settings); }};

}  // namespace
}  // namespace sonnx
