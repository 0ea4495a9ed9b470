// Convolutions of stride 1 by Winograd's minimal filtering: y = A' [(G g G') * (B' d B)] A for a tile d of the input.
// The sum over channels makes one GEMM for each point of a tile, whose rows are the tiles.
#include <atomic>

#include "steps/im2col.hpp"

namespace sonnx {
namespace {

// A block of tiles is transformed, multiplied and transformed back while it is in the second-level cache.
constexpr int64_t kBlock = 24, kMostPoints = 36, kMostOutputs = 16;
// The transforms magnify the error of the sums, which grows with the length of a chain of multiply-adds.
constexpr int64_t kLongestChain = 128;

// With a dilation, a tile takes every so many pixels, and as many tiles are interleaved.
struct Axis {
  int64_t size = 1, before = 0, output = 1, dilation = 1;
  int64_t input_stride = 0, output_stride = 0;  // in floats and in pixels
  int points = 1, outputs = 1;

  int64_t tiles() const {
    const int64_t span = outputs * dilation;
    return output / span * dilation + std::min(dilation, output % span);
  }
  int64_t start_of(int64_t tile) const { return tile / dilation * outputs * dilation + tile % dilation; }
  int outputs_from(int64_t start) const {
    return static_cast<int>(std::min<int64_t>(outputs, divide_up(output - start, dilation)));
  }
};

class Winograd {
 public:
  // `x` has its channels last. A tile that is one line runs `along`.
  Winograd(Context& context, const Weights& weights, const Epilogue& epilogue, const Tensor& x, const Axis& across,
           const Axis& along)
      : context_(context),
        w_(weights),
        epilogue_(epilogue),
        x_(x),
        across_(across),
        along_(along),
        channels_(x.shape[-1]),
        zeros_(channels_) {}

  // Returns whether all results are finite.
  bool run() const {
    const int64_t tiles = x_.shape[0] * across_.tiles() * along_.tiles(), threads = context_.pool.size();
    // With few tiles the weights are the larger operand, so threads share those out, and each transforms the input.
    const bool by_tiles = tiles >= 4 * kBlock * threads || w_.panels < threads;
    const int64_t slices = by_tiles ? 1 : std::min(w_.panels, threads);
    const int64_t blocks = by_tiles ? std::min(round_up(divide_up(tiles, kBlock), threads), divide_up(tiles, 6))
                                    : divide_up(tiles, kBlock + kBlock / 4);
    const int64_t height = divide_up(tiles, blocks);
    // Points lie an odd number of cache lines apart, or they would all fall in one set.
    const int64_t row = w_.length + context_.kernels.lanes, panel = context_.kernels.panel;
    const Layout layout{round_up(row, 16), round_up(height * round_up(row, 16), 32) + 16,
                        round_up(height * panel, 32) + 16};
    const Scratch scratch =
        context_.scratch(w_.segments * (layout.inputs + layout.products) + std::max(height, kMostOutputs) * panel);
    std::atomic<bool> is_finite = true;
    context_.pool.run(blocks * slices, [&](int64_t task, int thread) {
      const int64_t block = task % blocks, slice = task / blocks, first = tiles * block / blocks;
      const int count = static_cast<int>(tiles * (block + 1) / blocks - first);
      float *inputs = scratch.of(thread), *products = inputs + w_.segments * layout.inputs;
      Corner corners[2 * kBlock];
      for (int t = 0; t < count; ++t) {
        corners[t] = corner_of(first + t);
        transform_input(corners[t], inputs + t * layout.row, layout.inputs);
      }
      for (int64_t p = w_.panels * slice / slices; p < w_.panels * (slice + 1) / slices; ++p) {
        multiply(inputs, count, p, layout, products);
        for (int t = 0; t < count; ++t) {
          if (!finish(corners[t], p, products + t * panel, layout.products, products + w_.segments * layout.products))
            is_finite.store(false, std::memory_order_relaxed);
        }
      }
    });
    return is_finite;
  }

 private:
  // In floats: from one tile's transformed input to the next, and from point to point.
  struct Layout {
    int64_t row, inputs, products;
  };
  struct Corner {
    int64_t image, across, along;
  };

  Corner corner_of(int64_t tile) const {
    const int64_t line = tile / along_.tiles();
    return {line / across_.tiles(), across_.start_of(line % across_.tiles()), along_.start_of(tile % along_.tiles())};
  }

  int columns_of(int64_t panel) const { return static_cast<int>(std::min(w_.width, w_.columns - panel * w_.width)); }

  void transform_input(const Corner& corner, float* to, int64_t stride) const {
    const float* image = x_.as<float>() + corner.image * x_.strides[0];
    const int64_t piece = along_.points - along_.outputs + 1;
    for (int64_t done = 0, tap = 0; done < w_.length; done += channels_, tap += piece) {
      const float *pixels[kMostPoints], **next = pixels;
      for (int i = 0; i < across_.points; ++i) {
        const int64_t line = corner.across + i * across_.dilation - across_.before;
        for (int j = 0; j < along_.points; ++j) {
          const int64_t at = corner.along + (tap + j) * along_.dilation - along_.before;
          const bool is_inside = line >= 0 && line < across_.size && at >= 0 && at < along_.size;
          *next++ = is_inside ? image + line * across_.input_stride + at * along_.input_stride : zeros_.data();
        }
      }
      context_.kernels.winograd_input({w_.tile, pixels, channels_, to + done, stride});
    }
  }

  void multiply(const float* inputs, int count, int64_t panel, const Layout& layout, float* products) const {
    const char* rows[2 * kBlock];
    for (int t = 0; t < count; ++t) rows[t] = reinterpret_cast<const char*>(inputs + t * layout.row);
    const Kernels& kernels = context_.kernels;
    const int64_t parts = divide_up(w_.length, kLongestChain), word_bytes = 4 * w_.width;
    float* partial = products + w_.segments * layout.products;
    const char *weights = w_.panel(panel), *end = w_.panel(w_.panels);
    for (int64_t point = 0; point < w_.segments; ++point) {
      float* sums = products + point * layout.products;
      for (int64_t part = 0; part < parts; ++part) {
        const int64_t first = w_.length * part / parts;
        const KSegment depth{4 * (point * layout.inputs + first), w_.length * (part + 1) / parts - first};
        const char* next = weights + depth.words * word_bytes;
        kernels.gemm_f32({rows, count, &depth, 1, weights, word_bytes, columns_of(panel), part ? partial : sums,
                          kernels.panel, false, next == end ? w_.data : next});
        if (part) kernels.map(Op::add, sums, partial, nullptr, int64_t{count} * kernels.panel, sums);
        weights = next;
      }
    }
  }

  bool finish(const Corner& corner, int64_t panel, const float* products, int64_t stride, float* pixels) const {
    const Kernels& kernels = context_.kernels;
    const bool is_finite = kernels.winograd_output({w_.tile, products, stride, columns_of(panel), pixels});
    const int64_t first = corner.image * across_.output * along_.output + corner.across * across_.output_stride +
                          corner.along * along_.output_stride;
    const int count = along_.outputs_from(corner.along);
    for (int64_t i = 0, lines = across_.outputs_from(corner.across); i < lines; ++i) {
      kernels.epilogue(epilogue_, {pixels + i * along_.outputs * kernels.panel, nullptr,
                                   first + i * across_.dilation * across_.output_stride, panel * w_.width, count,
                                   columns_of(panel), along_.dilation * along_.output_stride});
    }
    return is_finite;
  }

  Context& context_;
  const Weights& w_;
  const Epilogue& epilogue_;
  const Tensor& x_;
  Axis across_, along_;
  int64_t channels_;
  std::vector<float> zeros_;
};

// The window is 3x3 for a square tile, and otherwise has one axis of several taps.
Step winograd(const Settings& settings) {
  const Gemm gemm(settings);
  const Window window(settings);
  const Weights& packed = gemm.weights();
  require(packed.kind == Weights::Kind::winograd && packed.taps == window.kernel.product(), "transformed filters");
  require(window.rank <= 2 && window.strides.product() == 1 && !window.ceil, "one or two axes, and no stride");
  const int main = window.kernel[-1] > 1 ? window.rank - 1 : 0;
  require(packed.tile.is_square ? window.kernel == Dims{3, 3} : window.kernel[main] == packed.taps,
          "a window like the tile");
  const int64_t piece = packed.tile.points - packed.tile.outputs + 1;
  const int64_t channels = packed.length / divide_up(window.kernel[main], piece);

  return [=](Context& context, Values& v) {
    const Weights& w = gemm.weights();
    const Window::Fit fit = window.fit(v[0]);
    require(v[0].shape[1] == channels, "as many channels as the weights have");
    const Dims order = window.channels_last();
    const Tensor x = context.float_rows(gemm.as_a(context, v[0]).permuted(order));
    const auto axis = [&](int i, bool is_transformed) {
      Axis made{
          x.shape[i + 1], fit.before[i], fit.output[i], 1, x.strides[i + 1], i + 1 < window.rank ? fit.output[1] : 1};
      if (!is_transformed) return made;
      made.dilation = window.dilations[i];
      made.points = w.tile.points;
      made.outputs = w.tile.outputs;
      return made;
    };
    const Gemm::Output output = gemm.output(context, v, Dims{x.shape[0], w.columns} + fit.output, order);
    const Gemm::Call call = gemm.call(context, v, output);
    const Axis across = window.rank == 2 ? axis(1 - main, w.tile.is_square) : Axis{};
    // A NaN or an infinity would spread over its tile, so the definition has to place it.
    require(output.y.count() == 0 || Winograd(context, w, call.epilogue, x, across, axis(main, true)).run(),
            "finite values, for Winograd's method");
    v.set(output.y);
  };
}

const StepKind kind{"winograd", winograd};

}  // namespace
}  // namespace sonnx
