#include "runtime/plan.hpp"

#include "runtime/kv_cache.hpp"

namespace sonnx {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kPollInterval{100};
constexpr int kMostPorts = 1 << 20;

// Handing over a small view would keep its whole block alive.
bool can_hand_over(const Tensor& result, bool keep_layout) {
  const auto bytes = static_cast<size_t>(result.count() * size_of(result.type));
  const size_t held = result.storage->own_bytes;
  return result.storage.use_count() == 1 && held > 0 && held <= 3 * bytes + 1024 &&
         (result.is_dense() || (keep_layout && result.permuted(result.memory_order()).is_dense()));
}

template <class Body> void within_memory(const Plan* plan, size_t step, const Body& body) {
  try {
    body();
  } catch (const std::bad_alloc&) {
    throw TooLarge(plan, step);
  }
}

void poll_if_due(Monitor& monitor, Clock::time_point now) {
  if (now - monitor.polled < kPollInterval) return;
  monitor.poll();
  monitor.polled = now;
}

}  // namespace

Plan::Plan(std::shared_ptr<Engine> engine, int input_count)
    : engine_(std::move(engine)), input_count_(input_count), value_count_(input_count) {
  require(engine_ != nullptr, "an engine");
  require(input_count >= 0 && input_count < kMostPorts, "a number of inputs");
}

void Plan::check_open(const std::vector<int>& values, int lowest) const {
  require(!sealed_, "a plan that is not sealed yet");
  for (const int value : values) require(value >= lowest && value < value_count_, "a value that exists");
}

int Plan::add_constant(Tensor value) {
  check_open({}, 0);
  constants_.push_back(std::move(value));
  constant_values_.push_back(value_count_);
  return value_count_++;
}

int Plan::add_step(Step step, Step fallback, std::vector<int> inputs, int output_count) {
  check_open(inputs, -1);
  require(step || fallback, "a step or a fallback");
  require(output_count > 0 && output_count < kMostPorts, "a number of outputs");
  Entry& entry = entries_.emplace_back(Entry{std::move(step), std::move(fallback), std::move(inputs), {}, {}});
  for (int i = 0; i < output_count; ++i) entry.outputs.push_back(value_count_++);
  return entry.outputs[0];
}

void Plan::seal(std::vector<int> outputs, bool keep_layouts) {
  check_open(outputs, 0);
  keep_layouts_ = keep_layouts;
  outputs_ = std::move(outputs);
  std::vector<bool> needed_later(value_count_);
  for (const int value : outputs_) needed_later[value] = true;
  for (const int value : constant_values_) needed_later[value] = true;
  for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) {
    for (const auto* values : {&entry->outputs, &entry->inputs}) {
      for (const int value : *values) {
        if (value < 0 || needed_later[value]) continue;
        needed_later[value] = true;
        entry->dead.push_back(value);
      }
    }
  }
  assign_slots();
  sealed_ = true;
}

// Renumbers values as `Values` reads them. A slot is used again once its value is dead, so that all stay in the cache.
void Plan::assign_slots() {
  std::vector<int> place(value_count_), vacant;
  for (; slot_count_ < input_count_; ++slot_count_) place[slot_count_] = slot_count_;
  for (size_t i = 0; i < constants_.size(); ++i) place[constant_values_[i]] = -2 - static_cast<int>(i);
  const auto renumber = [&](std::vector<int>& values) {
    for (int& value : values) value = value < 0 ? value : place[value];
  };
  for (Entry& entry : entries_) {
    for (const int value : entry.outputs) {
      if (vacant.empty()) vacant.push_back(slot_count_++);
      place[value] = vacant.back();
      vacant.pop_back();
    }
    for (auto* values : {&entry.inputs, &entry.outputs, &entry.dead}) renumber(*values);
    vacant.insert(vacant.end(), entry.dead.begin(), entry.dead.end());
  }
  renumber(outputs_);
}

void Plan::run_entry(const Entry& entry, Context& context, std::vector<Tensor>& slots, StepRecord* record) const {
  Values values(slots, constants_, entry.inputs, entry.outputs, entry.dead);
  const auto fall_back = [&] {
    values.widen_inputs(context);
    entry.fallback(context, values);
  };
  if (!entry.step) return fall_back();
  try {
    entry.step(context, values);
    require(slots[entry.outputs.back()].storage != nullptr, "fewer outputs");
  } catch (const Unsupported& reason) {
    if (!entry.fallback) throw;
    if (record) record->unsupported = reason.what();
    fall_back();
  }
}

std::vector<bool> Plan::steps_not_leading_to(const std::vector<int>& results) const {
  std::vector<bool> skipped(entries_.size()), live(slot_count_);
  const auto need = [&](const std::vector<int>& values) {
    for (const int value : values) {
      if (value >= 0) live[value] = true;
    }
  };
  need(results);
  for (size_t i = entries_.size(); i-- > 0;) {
    const std::vector<int>& outputs = entries_[i].outputs;
    skipped[i] = std::none_of(outputs.begin(), outputs.end(), [&](int value) { return live[value]; });
    for (const int value : outputs) live[value] = false;
    if (!skipped[i]) need(entries_[i].inputs);
  }
  return skipped;
}

std::vector<Tensor> Plan::run_steps(Context& context, std::vector<Tensor> slots, const std::vector<int>& results,
                                    const std::vector<bool>& skipped) const {
  require(sealed_, "a sealed plan");
  require(static_cast<int>(slots.size()) == input_count_, "one value for each input");
  slots.resize(slot_count_);
  Monitor& monitor = *context.monitor;
  StepRecord* records =
      monitor.profile ? monitor.profile->try_emplace(this, entries_.size()).first->second.data() : nullptr;

  Clock::time_point last = Clock::now();
  poll_if_due(monitor, last);  // a loop's body may have no step
  for (size_t i = 0; i < entries_.size(); ++i) {
    const bool runs = skipped.empty() || !skipped[i];
    StepRecord* record = records && runs ? records + i : nullptr;
    if (runs) within_memory(this, i, [&] { run_entry(entries_[i], context, slots, record); });
    for (const int value : entries_[i].dead) slots[value].storage.reset();
    const Clock::time_point now = Clock::now();
    if (record) {
      ++record->calls;
      record->seconds += std::chrono::duration<double>(now - last).count();
    }
    poll_if_due(monitor, last = now);
  }

  std::vector<Tensor> tensors;
  tensors.reserve(results.size());
  for (const int value : results) tensors.push_back(value >= 0 ? slots[value] : constants_[-2 - value]);
  return tensors;
}

std::vector<Tensor> Plan::run_body(Context& context, std::vector<Tensor> inputs) const {
  return run_steps(context, std::move(inputs), outputs_, {});
}

std::vector<Tensor> Plan::run(std::vector<Tensor> inputs, Monitor monitor,
                              const std::optional<std::vector<int>>& wanted) const {
  Context context = engine_->context();
  context.monitor = &monitor;
  std::vector<Tensor> results;
  if (wanted) {
    std::vector<int> values;
    for (const int position : *wanted) values.push_back(outputs_.at(position));
    results = run_steps(context, std::move(inputs), values, steps_not_leading_to(values));
  } else {
    results = run_body(context, std::move(inputs));
  }
  for (Tensor& result : results) {
    if (result.type != Type::opaque && !can_hand_over(result, keep_layouts_) && !KvCache::holding(result)) {
      within_memory(this, entries_.size(),
                    [&] { result = result.is_narrowed() ? context.dense_floats(result) : context.copied(result); });
    }
  }
  engine_->end_run();
  return results;
}

}  // namespace sonnx
