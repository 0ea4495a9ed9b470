// Convolutions, channels last. Once the input is padded, a window is a few contiguous stretches at fixed
// offsets from its corner, so the product reads them where they lie and no patch is ever copied.
#include <numeric>

#include "steps/depthwise.hpp"
#include "steps/im2col.hpp"

namespace sonnx {
namespace {

// Copying a whole image to pad it costs too much if it is this large, and if few products follow for each element.
constexpr int64_t kLargeImageBytes = 96 << 10, kFewProducts = 1024;

// Packed weights have a segment for each tap of the window, or for each line of taps along the last axis.
struct Filters {
  Filters(const Weights& weights, const Window& window) {
    const int64_t taps = window.kernel.product();
    joined = weights.segments == taps ? 1 : window.kernel[-1];
    require(weights.kind != Weights::Kind::blocks && weights.kind != Weights::Kind::winograd && !window.ceil,
            "a convolution of floats or integers");
    require(weights.segments * joined == taps && weights.length % joined == 0, "weights of the window's size");
    require(joined == 1 || (weights.groups == 1 && window.dilations[-1] == 1), "taps that lie side by side");
    channels = weights.kind == Weights::Kind::depthwise ? weights.columns : weights.groups * weights.length / joined;
    require(weights.kind != Weights::Kind::depthwise || joined == 1, "a weight for each tap");
    products = taps * weights.columns;
    reads_past = weights.length % weights.kr != 0;
  }

  int64_t joined, channels;
  int64_t products;  // for each element of the input
  bool reads_past;
};

// Slides a window over an `x` that has its channels last.
class Correlation {
 public:
  Correlation(Context& context, const Gemm& gemm, const Epilogue& epilogue, const Window& window, const Tensor& x,
              const Sweep& sweep)
      : context_(context),
        gemm_(gemm),
        epilogue_(epilogue),
        window_(window),
        filters_(gemm.weights(), window),
        x_(x),
        sweep_(sweep) {
    require(x.shape[-1] == filters_.channels, "as many channels as the weights have");
  }

  // The windows that need no padding read a large image where it lies. Only the strips around them are copied.
  void run() const {
    if (gemm_.weights().kind == Weights::Kind::depthwise)
      return run_depthwise(context_, gemm_.weights(), epilogue_, window_, readable(context_, x_, true), sweep_);
    Dims low = Dims::filled(window_.rank, 0), high = sweep_.output, inner_low = low, inner_high = high, inner = high;
    for (int i = 0; i < window_.rank; ++i) {
      const int64_t stride = window_.strides[i], reach = x_.shape[i + 1] + sweep_.before[i] - window_.extent(i);
      inner_low[i] = std::min(divide_up(std::max<int64_t>(sweep_.before[i], 0), stride), high[i]);
      inner_high[i] = std::clamp(reach < 0 ? 0 : reach / stride + 1, inner_low[i], high[i]);
      inner[i] = inner_high[i] - inner_low[i];
    }
    const bool is_large = x_.shape.part(1, x_.rank()).product() * size_of(x_.type) >= kLargeImageBytes;
    if (is_large && filters_.products <= kFewProducts && has_dense_lines(x_) &&
        8 * inner.product() >= 7 * high.product()) {
      multiply(inner_low, inner_high);
      for (int i = 0; i < window_.rank; ++i) {
        Dims before_end = high, after_start = low;
        before_end[i] = inner_low[i];
        after_start[i] = inner_high[i];
        multiply(low, before_end);
        multiply(after_start, high);
        low[i] = inner_low[i];
        high[i] = inner_high[i];
      }
    } else {
      multiply(low, high);
    }
  }

 private:
  // The windows from `low` up to `high`.
  void multiply(const Dims& low, const Dims& high) const {
    Window::Fit box{sweep_.output, sweep_.before, sweep_.before};
    Tensor read = x_;
    int64_t first = sweep_.first;
    for (int i = 0; i < window_.rank; ++i) {
      box.output[i] = high[i] - low[i];
      if (box.output[i] == 0) return;
      const int64_t size = x_.shape[i + 1], start = low[i] * window_.strides[i] - sweep_.before[i];
      const int64_t span = (box.output[i] - 1) * window_.strides[i] + window_.extent(i);
      const int64_t from = std::clamp<int64_t>(start, 0, size),
                    count = std::clamp<int64_t>(start + span, 0, size) - from;
      read = read.sliced(i + 1, count ? from : 0, count);
      box.before[i] = count ? from - start : 0;
      box.after[i] = span - count - box.before[i];
      first += low[i] * sweep_.strides[i + 1];
    }
    const Tensor x = gemm_.for_kernel(context_, padded(context_, read, box, epilogue_.input_zero, filters_.reads_past));
    Rows rows = im2col(x, window_, box, filters_.joined, gemm_.weights().groups);
    rows.first_result = first;
    if (!(sweep_.strides == dense_strides(rows.shape, Dims::counting(rows.shape.size()))))
      rows.result_strides = sweep_.strides;
    run_gemm(context_, gemm_.weights(), rows, false, epilogue_);
  }

  Context& context_;
  const Gemm& gemm_;
  const Epilogue& epilogue_;
  const Window& window_;
  Filters filters_;
  const Tensor& x_;
  Sweep sweep_;
};

Dims pixel_strides(int64_t images, const Dims& output) {
  return dense_strides(Dims{images} + output, Dims::counting(output.size() + 1));
}

Tensor convolved(Context& context, const Values& v, const Gemm& gemm, const Window& window) {
  const Window::Fit fit = window.fit(v[0]);
  const Dims order = window.channels_last();
  const Tensor x = gemm.as_a(context, v[0]).permuted(order);
  const Gemm::Output output =
      gemm.output(context, v, Dims{x.shape[0], gemm.weights().all_columns()} + fit.output, order);
  const Gemm::Call call = gemm.call(context, v, output);
  const Correlation correlation(context, gemm, call.epilogue, window, x,
                                {fit.output, fit.before, 0, pixel_strides(x.shape[0], fit.output)});
  if (output.y.count() > 0) correlation.run();
  return output.y;
}

Step convolution(const Settings& settings) {
  return [gemm = Gemm(settings), window = Window(settings)](Context& context, Values& v) {
    v.set(convolved(context, v, gemm, window));
  };
}

// Its filters are an input, of bytes, and are packed in each run.
Step integer_convolution(const Settings& settings) {
  const int64_t groups = settings.integer("groups", 1);
  return [=, gemm = Gemm(settings, nullptr, 1), window = Window(settings)](Context& context, Values& v) {
    const Tensor& w = v[Gemm::kWeights];
    require(w.rank() == window.rank + 2 && w.shape.part(2, w.rank()) == window.kernel, "filters of the window's size");
    require(groups > 0 && w.shape[0] % groups == 0, "as many filters in each group");
    const int64_t each = w.shape[0] / groups;
    const Tensor by_tap =
        context.reshaped(w, {groups, each, w.shape[1], window.kernel.product()}).permuted({0, 3, 2, 1});
    Tensor zeros;
    if (v.has(Gemm::kWeightZero))
      zeros = context.reshaped(v[Gemm::kWeightZero].broadcast({w.shape[0]}), {groups, each});
    v.set(convolved(context, v, gemm.with({context, by_tap, zeros.storage ? &zeros : nullptr}), window));
  };
}

// The outputs of a transposed convolution that lie a stride apart, its phases, each are an ordinary convolution by some
// of the taps. Neighbouring phases that read the same pixels can be the columns of one.
struct Phase {
  Gemm gemm;
  Window window;
  Dims first;  // of its outputs
};

// Beside the window's, the settings are "filters", "output_padding", the number of "phases", and for phase 0 and so on
// "weights_0", "kernel_0", "before_0" and "first_0".
Step transposed_convolution(const Settings& settings) {
  const Window window(settings);
  const int64_t filters = settings.integer("filters");
  const Dims extra = settings.integers("output_padding");
  require(extra.size() == window.rank && filters > 0, "filters, and output padding for each axis");
  std::vector<Phase> phases;
  int64_t covered = 0;
  for (int64_t p = 0, count = settings.integer("phases"); p < count; ++p) {
    const auto name = [p](const char* stem) { return stem + std::to_string(p); };
    const auto weights = settings.object<Weights>(name("weights_"));
    require(weights->all_columns() % filters == 0, "whole phases");
    const int64_t joined = weights->all_columns() / filters;
    Phase phase{Gemm(settings, weights, joined), window, settings.integers(name("first_"))};
    Window& own = phase.window;
    own.kernel = settings.integers(name("kernel_"));
    own.before = settings.integers(name("before_"));
    require(own.kernel.size() == window.rank && own.before.size() == window.rank && phase.first.size() == window.rank,
            "phases with an entry for each axis");
    for (int i = 0; i < window.rank; ++i) {
      const int64_t last = window.strides[i] - (i + 1 < window.rank ? 1 : joined);
      require(own.kernel[i] > 0 && own.kernel[i] <= window.kernel[i] && phase.first[i] >= 0 && phase.first[i] <= last &&
                  own.before[i] > -kTooLarge && own.before[i] < kTooLarge,
              "phases within the window");
      own.dilations[i] /= std::gcd(window.dilations[i], window.strides[i]);
      own.strides[i] = 1;
    }
    covered += joined;
    phases.push_back(std::move(phase));
  }
  require(covered == window.strides.product(), "every phase");
  for (const Phase& phase : phases)
    require(phase.gemm.weights().are_integers() == phases[0].gemm.weights().are_integers(), "weights of one kind");

  return [=](Context& context, Values& v) {
    require(v[0].rank() == window.rank + 2 && v[0].count() > 0, "an input with the window's axes");
    const Dims order = window.channels_last();
    const Tensor x = readable(context, phases[0].gemm.as_a(context, v[0]).permuted(order), false);
    Dims sizes;
    for (int i = 0; i < window.rank; ++i) {
      sizes.push(times(x.shape[i + 1] - 1, window.strides[i]) + window.extent(i) + times(extra[i], 1) -
                 window.before[i] - window.after[i]);
      require(sizes[i] > 0, "an output that is not empty");
    }
    const Gemm::Output output = phases[0].gemm.output(context, v, Dims{x.shape[0], filters} + sizes, order);
    for (const Phase& phase : phases) {
      Sweep sweep{sizes, phase.window.before, 0, pixel_strides(x.shape[0], sizes)};
      for (int i = 0; i < window.rank; ++i) {
        sweep.output[i] = divide_up(sizes[i] - phase.first[i], window.strides[i]);
        sweep.first += phase.first[i] * sweep.strides[i + 1];
        sweep.strides[i + 1] = times(sweep.strides[i + 1], window.strides[i]);
      }
      const int64_t last = phase.first[-1] + phase.gemm.weights().all_columns() / filters - 1;
      require(divide_up(sizes[-1] - last, window.strides[-1]) == sweep.output[-1], "joined phases of one length");
      if (sweep.output.product() == 0) continue;
      const Gemm::Call call = phase.gemm.call(context, v, output);
      Correlation(context, phase.gemm, call.epilogue, phase.window, x, sweep).run();
    }
    v.set(output.y);
  };
}

const StepKind kinds[] = {{"convolution", convolution},
                          {"integer_convolution", integer_convolution},
                          {"transposed_convolution", transposed_convolution}};

}  // namespace
}  // namespace sonnx
