// NonMaxSuppression.
#include <cmath>
#include <numeric>

#include "runtime/step.hpp"

namespace sonnx {
namespace {

struct Box {
  float low[2], high[2], area;
};

Box box_of(const float* given, bool centred) {
  Box box{};
  for (int i = 0; i < 2; ++i) {
    const float a = given[i], b = given[2 + i];
    box.low[i] = centred ? a - b / 2 : std::min(a, b);
    box.high[i] = centred ? a + b / 2 : std::max(a, b);
  }
  box.area = (box.high[0] - box.low[0]) * (box.high[1] - box.low[1]);
  return box;
}

float intersection_over_union(const Box& a, const Box& b) {
  const auto side = [&](int i) {
    return std::max(std::min(a.high[i], b.high[i]) - std::max(a.low[i], b.low[i]), 0.0F);
  };
  const float overlap = side(0) * side(1);
  return overlap / (a.area + b.area - overlap);
}

// Inputs: boxes, scores, and optionally the most boxes of a class, the threshold of overlap and that of scores.
Step non_max_suppression(const Settings& settings) {
  return [centred = settings.flag("center_point_box")](Context& context, Values& v) {
    for (const int i : {0, 1, 3, 4}) require(!v.has(i) || v[i].type == Type::f32, "float32");
    for (const int i : {2, 3, 4}) require(!v.has(i) || v[i].count() == 1, "one number for each limit");
    const Tensor boxes = context.dense(v[0]), scores = context.dense(v[1]);
    require(scores.rank() == 3 && boxes.shape == Dims{scores.shape[0], scores.shape[2], 4}, "a score for each box");
    float largest = 0;
    context.kernels.reduce_rows(Reduction::absmax, boxes.as<float>(), 1, boxes.count(), &largest);
    require(!std::isnan(largest), "boxes without NaN");
    const int64_t classes = scores.shape[1], count = scores.shape[2], lists = count ? scores.count() / count : 0;
    const int64_t most = std::clamp<int64_t>(v.has(2) ? v[2].integer(0) : 0, 0, count);
    const float threshold = v.has(3) ? *v[3].as<float>() : 0;
    const auto is_nan = [](float x) { return std::isnan(x); };
    require(v.has(4) || std::none_of(scores.as<float>(), scores.as<float>() + scores.count(), is_nan),
            "scores without NaN");
    const float* lowest = v.has(4) ? v[4].as<float>() : nullptr;
    const Tensor kept = context.allocate(Type::i64, {lists, most});
    std::vector<int64_t> kept_counts(lists);
    const Scratch heaps = context.scratch(2 * count), survivors = context.scratch(most * int64_t{sizeof(Box) / 4});
    context.each(lists, 4 * count, [&](int64_t list, int thread) {
      const float* score = scores.as<float>() + list * count;
      auto *heap = reinterpret_cast<int64_t*>(heaps.of(thread)), *end = heap;
      auto* chosen = reinterpret_cast<Box*>(survivors.of(thread));
      for (int64_t i = 0; i < count; ++i) {
        if (!lowest || score[i] > *lowest) *end++ = i;
      }
      // A heap orders only as many candidates as are looked at.
      const auto after = [score](int64_t i, int64_t j) {
        return score[i] < score[j] || (score[i] == score[j] && i > j);
      };
      std::make_heap(heap, end, after);
      int64_t n = 0;
      while (end != heap && n < most) {
        std::pop_heap(heap, end--, after);
        const Box box = box_of(boxes.as<float>() + (list / classes * count + *end) * 4, centred);
        if (std::any_of(chosen, chosen + n,
                        [&](const Box& other) { return intersection_over_union(other, box) > threshold; }))
          continue;
        kept.as<int64_t>()[list * most + n] = *end;
        chosen[n++] = box;
      }
      kept_counts[list] = n;
    });
    const Tensor y =
        context.allocate(Type::i64, {std::accumulate(kept_counts.begin(), kept_counts.end(), int64_t{0}), 3});
    auto* to = y.as<int64_t>();
    for (int64_t list = 0; list < lists; ++list) {
      for (int64_t i = 0; i < kept_counts[list]; ++i) {
        for (const int64_t entry : {list / classes, list % classes, kept.as<int64_t>()[list * most + i]}) *to++ = entry;
      }
    }
    v.set(y);
  };
}

const StepKind kind{"non_max_suppression", non_max_suppression};

}  // namespace
}  // namespace sonnx
