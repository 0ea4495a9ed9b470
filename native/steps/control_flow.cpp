// If, Loop and Scan. A body is a plan that takes its own inputs and then the values that it captures, which are the
// last inputs of the step.
#include "runtime/kv_cache.hpp"
#include "runtime/plan.hpp"

namespace sonnx {
namespace {

using Tensors = std::vector<Tensor>;

std::shared_ptr<const Plan> body_of(const Settings& settings, const std::string& name) {
  auto body = settings.object<Plan>(name);
  if (!body->is_sealed() || &body->engine().context().kernels != &settings.context.kernels)
    throw BadSetting(name + " is not a sealed plan for this target");
  return body;
}

int count_of(const Settings& settings, const std::string& name) {
  require(settings.integer(name) >= 0 && settings.integer(name) < 1 << 20, "a number of values");
  return static_cast<int>(settings.integer(name));
}

void append_inputs(const Values& v, int first, int last, Tensors& to) {
  for (int i = first; i < last; ++i) to.push_back(v.any(i));
}

int64_t only_entry(const Tensor& x) {
  require(x.type != Type::opaque && x.count() == 1, "one element");
  return x.integer(0);
}

template <class T> Tensor scalar(Context& context, Type type, T value) {
  Tensor x = context.allocate(type, {});
  *x.as<T>() = value;
  return x;
}

// Along a new first axis. `empty` stands in where there was no iteration.
Tensor stacked(Context& context, const Tensors& slices, const Tensor& empty) {
  if (slices.empty()) return empty;
  Tensor y = context.allocate(slices[0].type, Dims{static_cast<int64_t>(slices.size())} + slices[0].shape);
  Tensor place{y.type, slices[0].shape, y.strides.part(1, y.rank()), nullptr, nullptr};
  for (size_t i = 0; i < slices.size(); ++i) {
    place.data = y.at(static_cast<int64_t>(i) * y.strides[0]);
    context.copy(slices[i], place);
  }
  return y;
}

// What Loop and Scan have in common: carried values, and a slice of each further output from every iteration.
class Iteration {
 public:
  Iteration(const Values& v, int first_carried, int carried) {
    require(carried <= v.output_count(), "an output for each carried value");
    append_inputs(v, first_carried, first_carried + carried, carried_);
    slices_.resize(v.output_count() - carried);
  }

  int stacks() const { return static_cast<int>(slices_.size()); }
  void give_carried(Tensors& inputs) { std::move(carried_.begin(), carried_.end(), std::back_inserter(inputs)); }

  void take(Tensors results, size_t first) {
    require(results.size() == first + carried_.size() + slices_.size(), "a result of the body for each output");
    auto next = results.begin() + static_cast<int64_t>(first);
    for (Tensor& value : carried_) value = std::move(*next++);
    for (Tensors& slices : slices_) slices.push_back(std::move(*next++));
  }

  // The inputs from `first_empty` on are the stacks of no iteration.
  template <class Arrange> void finish(Context& context, Values& v, int first_empty, const Arrange& arrange) const {
    int output = 0;
    for (const Tensor& value : carried_) v.set(value, output++);
    for (int i = 0; i < stacks(); ++i) v.set(arrange(i, stacked(context, slices_[i], v[first_empty + i])), output++);
  }

 private:
  Tensors carried_;
  std::vector<Tensors> slices_;
};

// Inputs: the condition, then the captured values.
Step if_step(const Settings& settings) {
  return [yes = body_of(settings, "then"), no = body_of(settings, "else")](Context& context, Values& v) {
    const Plan& branch = only_entry(v[0]) ? *yes : *no;
    require(branch.output_count() == v.output_count(), "a result of the branch for each output");
    Tensors captured;
    append_inputs(v, 1, v.size(), captured);
    // A KV cache that grows in the branch would otherwise keep its old pages to the end.
    for (int i = 1; i < v.size(); ++i) {
      if (KvCache::holding(captured[i - 1])) v.release(i);
    }
    const Tensors results = branch.run_body(context, std::move(captured));
    for (int i = 0; i < v.output_count(); ++i) v.set(results[i], i);
  };
}

// Inputs: the trip count and the condition (both optional), the carried values, the empty stacks, the captured values.
Step loop(const Settings& settings) {
  return [body = body_of(settings, "body"), carried = count_of(settings, "carried")](Context& context, Values& v) {
    Iteration iteration(v, 2, carried);
    const int64_t trips = v.has(0) ? only_entry(v[0]) : INT64_MAX;
    Tensor going = v.has(1) ? v[1] : scalar<uint8_t>(context, Type::boolean, 1);
    for (int64_t trip = 0; trip < trips && (!v.has(1) || only_entry(going)); ++trip) {
      Tensors inputs{scalar(context, Type::i64, trip), going};
      iteration.give_carried(inputs);
      append_inputs(v, 2 + v.output_count(), v.size(), inputs);
      Tensors results = body->run_body(context, std::move(inputs));
      require(!results.empty(), "a condition from the body");
      going = results[0];
      iteration.take(std::move(results), 1);
    }
    iteration.finish(context, v, 2 + carried, [](int, Tensor stack) { return stack; });
  };
}

// Along which axis of a tensor the iterations lie, and in which direction.
struct Layout {
  int64_t axis;
  bool backwards;

  // The order of axes that puts the iterations first.
  Dims order(const Tensor& x) const {
    Dims axes = Dims::counting(x.rank());
    std::rotate(axes.begin(), axes.begin() + x.axis(axis), axes.begin() + x.axis(axis) + 1);
    return axes;
  }
  Tensor directed(const Tensor& x) const { return backwards ? x.sliced(0, x.shape[0] - 1, x.shape[0], -1) : x; }
  Tensor to_first_axis(const Tensor& x) const { return directed(x.permuted(order(x))); }
  Tensor from_first_axis(const Tensor& x) const {
    const Dims there = order(x);
    Dims back = there;
    for (int i = 0; i < x.rank(); ++i) back[there[i]] = i;
    return directed(x).permuted(back);
  }
};

std::vector<Layout> layouts_of(const Settings& settings, const std::string& side) {
  const Tensor axes = settings.context.dense(settings.tensor(side + "_axes"));
  const Tensor backwards = settings.context.dense(settings.tensor(side + "_backwards"));
  require(axes.rank() == 1 && axes.shape == backwards.shape, "as many directions as axes");
  std::vector<Layout> layouts(axes.count());
  for (int64_t i = 0; i < axes.count(); ++i) layouts[i] = {axes.integer(i), backwards.integer(i) != 0};
  return layouts;
}

// Inputs: the carried values, the scanned ones, the empty stacks, the captured values.
Step scan(const Settings& settings) {
  const std::vector<Layout> sources = layouts_of(settings, "input"), stacks = layouts_of(settings, "output");
  require(!sources.empty(), "something to scan");
  return [=, body = body_of(settings, "body"), carried = count_of(settings, "carried")](Context& context, Values& v) {
    Iteration iteration(v, 0, carried);
    require(iteration.stacks() == static_cast<int>(stacks.size()), "an axis for each stack");
    Tensors scanned;
    int next = carried;
    for (const Layout& layout : sources) {
      scanned.push_back(layout.to_first_axis(v[next++]));
      require(scanned.back().shape[0] == scanned[0].shape[0], "scanned inputs of one length");
    }
    for (int64_t trip = 0; trip < scanned[0].shape[0]; ++trip) {
      Tensors inputs;
      iteration.give_carried(inputs);
      for (const Tensor& x : scanned)
        inputs.push_back(context.reshaped(x.sliced(0, trip, 1), x.shape.part(1, x.rank())));
      append_inputs(v, next + iteration.stacks(), v.size(), inputs);
      iteration.take(body->run_body(context, std::move(inputs)), 0);
    }
    iteration.finish(context, v, next, [&](int i, const Tensor& stack) { return stacks[i].from_first_axis(stack); });
  };
}

const StepKind kinds[] = {{"if", if_step, Reads::as_stored}, {"loop", loop}, {"scan", scan}};

}  // namespace
}  // namespace sonnx
