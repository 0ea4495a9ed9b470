// Mixture of experts: a GEMM for each expert, on the tokens that chose it.
#include <cmath>
#include <numeric>

#include "gemm/gemm.hpp"

namespace sonnx {
namespace {

// y[t, j] = x[t, j] W[e] + bias[e], with e = experts[t, j]. An x of [tokens, 1, K] serves all of a token's experts.
// With `shares`, y[t] is the sum over j of shares[t, j] y[t, j], added in the order of the experts' numbers.
// Inputs are x, experts, and optionally bias and shares. Settings are "experts", "weights_0" and so on, and
// "quantize_a".
class GroupedGemm {
 public:
  explicit GroupedGemm(const Settings& settings) : quantize_a_(settings.flag("quantize_a")) {
    for (int64_t e = 0, count = settings.integer("experts"); e < count; ++e) {
      const Weights& w = *weights_.emplace_back(settings.object<Weights>("weights_" + std::to_string(e)));
      check_weights(settings.context, w, quantize_a_);
      require(w.groups == 1 && w.segments == 1 && (w.kind == Weights::Kind::float32 || w.kind == Weights::Kind::blocks),
              "matrices for float activations");
      require(w.length == first().length && w.words == first().words && w.columns == first().columns,
              "experts of one shape");
    }
    require(!weights_.empty(), "an expert");
    epilogue_ = make_epilogue(settings, first());
    require(epilogue_.op_count == 0 && epilogue_.output_type == Type::f32, "no epilogue");
  }

  void operator()(Context& context, Values& v) const {
    constexpr int kBias = 2, kShares = 3;
    require(v[0].type == Type::f32 && v[0].rank() == 3 && v[1].type == Type::i64 && v[1].rank() == 2,
            "float32 rows and their experts");
    const Tensor x = context.float_rows(v[0]), experts = context.dense(v[1]);
    const int64_t tokens = experts.shape[0], k = experts.shape[1], length = first().length, columns = first().columns;
    require(x.shape == Dims{tokens, 1, length} || x.shape == Dims{tokens, k, length}, "a row for each token");
    const auto optional = [&](int i, const Dims& shape) {
      require(!v.has(i) || (v[i].type == Type::f32 && v[i].shape == shape), "float32 of the right shape");
      return v.has(i) ? context.dense(v[i]) : Tensor{};
    };
    const Tensor bias = optional(kBias, {expert_count(), columns}), shares = optional(kShares, experts.shape);
    const bool mixes = v.has(kShares);
    const Tensor y = context.allocate(Type::f32, mixes ? Dims{tokens, columns} : Dims{tokens, k, columns});
    if (mixes) std::fill_n(y.as<float>(), y.count(), 0.0F);

    const Groups groups = grouped(experts);
    const int64_t padded = first().words * first().kr, token_stride = x.strides[0];
    const int64_t choice_stride = x.shape[1] == 1 ? 0 : x.strides[1];
    const Tensor rows = context.allocate(Type::f32, {groups.largest, padded});
    const Tensor products = context.allocate(Type::f32, {groups.largest, columns});
    Epilogue epilogue = epilogue_;
    epilogue.output = products.data;
    for (int64_t e = 0; e < expert_count(); ++e) {
      const int64_t* choices = groups.choices.data() + groups.starts[e];
      const int64_t count = groups.starts[e + 1] - groups.starts[e];
      if (count == 0) continue;
      context.each(count, length / 4, [&](int64_t i, int) {
        const float* from = x.as<float>() + choices[i] / k * token_stride + choices[i] % k * choice_stride;
        std::fill_n(std::copy_n(from, length, rows.as<float>() + i * padded), padded - length, 0.0F);
      });
      run_gemm(context, *weights_[e], {rows.data, Type::f32, {count}, {4 * padded}, {0}, 0}, quantize_a_, epilogue);
      const auto map = context.kernels.map;
      context.each(count, columns / 2, [&](int64_t i, int) {
        float *product = products.as<float>() + i * columns,
              *to = y.as<float>() + choices[i] / (mixes ? k : 1) * columns;
        if (bias.data) map(Op::add, product, bias.as<float>() + e * columns, nullptr, columns, product);
        if (!mixes) return static_cast<void>(std::copy_n(product, columns, to));
        const float share = shares.as<float>()[choices[i]];
        for (int64_t c = 0; c < columns; ++c) to[c] += share * product[c];
      });
    }
    v.set(y);
  }

 private:
  // Positions in `experts`, sorted by what they hold. Those of expert e are [starts[e], starts[e + 1]).
  struct Groups {
    std::vector<int64_t> choices, starts;
    int64_t largest;
  };

  Groups grouped(const Tensor& experts) const {
    const int64_t *chosen = experts.as<int64_t>(), count = experts.count(), k = experts.shape[1];
    Groups groups{std::vector<int64_t>(count), std::vector<int64_t>(expert_count() + 1), 0};
    for (int64_t i = 0; i < count; ++i) {
      require(chosen[i] >= 0 && chosen[i] < expert_count(), "experts that exist");
      groups.largest = std::max(groups.largest, ++groups.starts[chosen[i] + 1]);
    }
    std::partial_sum(groups.starts.begin(), groups.starts.end(), groups.starts.begin());
    std::vector<int64_t> next = groups.starts;
    for (int64_t i = 0; i < count; ++i) {
      int64_t& place = next[chosen[i]];
      // Two threads would add to one row.
      require(place == groups.starts[chosen[i]] || groups.choices[place - 1] / k != i / k,
              "distinct experts for each token");
      groups.choices[place++] = i;
    }
    return groups;
  }

  const Weights& first() const { return *weights_.front(); }
  int64_t expert_count() const { return static_cast<int64_t>(weights_.size()); }

  std::vector<std::shared_ptr<const Weights>> weights_;
  Epilogue epilogue_{};
  bool quantize_a_;
};

Step grouped_gemm(const Settings& settings) { return GroupedGemm(settings); }

const StepKind kind{"grouped_gemm", grouped_gemm};

}  // namespace
}  // namespace sonnx
