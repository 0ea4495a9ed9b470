// The two GEMMs of attention, with the softmax between them.
#include <cmath>

#include "gemm/dynamic.hpp"
#include "runtime/step.hpp"

namespace sonnx {
namespace {

constexpr int kBand = 24;

// How often each head of x appears once it is unsqueezed, expanded to `wide` and reshaped to `merged`.
int64_t repeats(const Tensor& x, const Dims& wide, const Dims& merged) {
  require(x.rank() == 4 && wide.size() == 5 && merged.size() == 4 && wide[2] > 0, "heads that are repeated");
  require(std::count(merged.begin(), merged.end(), -1) <= 1, "one open size");
  for (int i = 0; i < 4; ++i) {
    const int64_t size = x.shape[i], expanded = wide[i + (i >= 2)];
    require(expanded == 1 || expanded == size, "only heads to be repeated");
    require(merged[i] == -1 || merged[i] == times(size, i == 1 ? wide[2] : 1), "only heads to be merged");
  }
  return wide[2];
}

// softmax(q k * scale + mask) v, for q [batch, heads, rows, depth], k [batch, heads, depth, keys] and
// v [batch, heads, keys, width]. With "zero_nan", a row whose softmax is NaN gives zeros. With "grouped", k is
// not yet transposed, k and v have fewer heads, and inputs 4 to 7 are the shapes that would repeat them.
class Attention {
 public:
  explicit Attention(const Settings& settings)
      : scores_{settings.number("scale", 1), nullptr, settings.type("rounded"),
                static_cast<int>(settings.integer("stages") & 15)},
        grouped_(settings.integer("grouped") != 0),
        zero_nan_(settings.integer("zero_nan") != 0) {
    require(is_float(scores_.rounded), "a float type to round to");
  }

  void operator()(Context& context, Values& in) const {
    const Type type = in[2].type;
    const int rank = in[0].rank();
    for (int i = 0; i < 3; ++i) {
      require(is_float(in[i].type) && in[i].rank() == rank && rank >= 2 && rank <= 4,
              "three float tensors of rank 2 to 4");
    }
    const auto of_rank_4 = [&](const Tensor& x) { return x.broadcast(Dims::filled(4 - rank, 1) + x.shape); };
    const Tensor q = of_rank_4(context.float_rows(in[0]));
    const int64_t batch = q.shape[0], heads = q.shape[1], rows = q.shape[2], shared = of_rank_4(in[1]).shape[1];
    int64_t group = shared == 1 ? heads : 1;
    if (grouped_) {
      group = repeats(in[1], in[4].integers(), in[5].integers());
      require(group == repeats(in[2], in[6].integers(), in[7].integers()) && in[2].shape[1] == shared,
              "keys and values in the same groups");
    }
    const Tensor k = with_leading(context.floats(grouped_ ? in[1].permuted({0, 1, 3, 2}) : in[1]), {batch, shared});
    const Tensor v = with_leading(context.floats(in[2]), {batch, shared});
    const int64_t keys = k.shape[3], width = v.shape[3];
    require(times(shared, group) == heads && k.shape[2] == q.shape[3] && v.shape[2] == keys && keys > 0,
            "heads and sizes that agree");
    Tensor mask;
    if (in.has(3)) {
      require(in[3].rank() <= rank, "a mask within the rank");
      mask = context.float_rows(in[3].broadcast(broadcast_shapes(in[3].shape, {keys})))
                 .broadcast({batch, heads, rows, keys});
    }
    // Heads lie side by side in the result, so that merging them afterwards copies nothing.
    Tensor y = context.allocate(type, {batch, heads, rows, width}, {0, 2, 1, 3});

    const Kernels& kernels = context.kernels;
    const int64_t key_floats = DynamicB::floats_for(kernels, k), value_floats = DynamicB::floats_for(kernels, v);
    const int64_t score_stride = round_up(keys, 16) + 16, result_stride = round_up(width, 16);
    const Scratch scratch = context.scratch(key_floats + value_floats + kBand * (score_stride + result_stride));
    const int64_t row_cost = keys * (q.shape[3] + width) / 8;
    share_matrices(context, y.count() ? batch * shared : 0, group * rows, row_cost,
                   [&](int64_t matrix, int64_t first, int64_t last, int thread) {
                     const int64_t b = matrix / shared, h = matrix % shared;
                     float *space = scratch.of(thread), *scores = space + key_floats + value_floats,
                           *results = scores + kBand * score_stride;
                     const DynamicB packed_keys(kernels, k, b * k.strides[0] + h * k.strides[1], space);
                     const DynamicB packed_values(kernels, v, b * v.strides[0] + h * v.strides[1], space + key_floats);
                     const auto row_of = [&](const Tensor& x, int64_t i) {
                       return x.at(b * x.strides[0] + (h * group + i / rows) * x.strides[1] + i % rows * x.strides[2]);
                     };
                     for (; first < last; first += kBand) {
                       const int count = static_cast<int>(std::min<int64_t>(kBand, last - first));
                       const char* starts[kBand];
                       for (int r = 0; r < count; ++r) starts[r] = row_of(q, first + r);
                       packed_keys.multiply(starts, count, scores, score_stride);
                       for (int r = 0; r < count; ++r) {
                         float* row = scores + r * score_stride;
                         Scores own = scores_;
                         own.mask = mask.data ? reinterpret_cast<const float*>(row_of(mask, first + r)) : nullptr;
                         kernels.softmax(row, keys, own, row);
                         if (zero_nan_ && std::isnan(row[0])) std::fill_n(row, keys, 0);
                         starts[r] = reinterpret_cast<const char*>(row);
                       }
                       packed_values.multiply(starts, count, results, result_stride);
                       for (int r = 0; r < count; ++r)
                         kernels.narrow(results + r * result_stride, width, type, row_of(y, first + r));
                     }
                   });
    y.reshape_in_place(y.shape.part(4 - rank, 4));
    in.set(y);
  }

 private:
  Scores scores_;
  bool grouped_, zero_nan_;
};

const StepKind kind{"attention", [](const Settings& settings) -> Step { return Attention(settings); }};

}  // namespace
}  // namespace sonnx
