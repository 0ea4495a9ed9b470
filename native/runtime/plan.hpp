// Steps in order, over numbered values. Once sealed it never changes, so any number of threads may run it.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/engine.hpp"
#include "runtime/step.hpp"

namespace sonnx {

class Plan;

struct StepRecord {
  int64_t calls = 0;
  double seconds = 0;       // with the steps of its bodies
  std::string unsupported;  // why the fallback ran instead, if it did
};

// A record for each step of each plan that a run entered.
using Profile = std::map<const Plan*, std::vector<StepRecord>>;

// Follows one run, through all the bodies that it enters.
struct Monitor {
  std::function<void()> poll = [] {};  // called now and then; it may throw
  Profile* profile = nullptr;
  std::chrono::steady_clock::time_point polled = std::chrono::steady_clock::now();
};

// Memory ran out in this step or, one past the last, for the outputs.
struct TooLarge : std::exception {
  TooLarge(const Plan* in, size_t at) : plan(in), step(at) {}
  const Plan* plan;
  size_t step;
};

class Plan {
 public:
  // Values 0 to input_count - 1 are the inputs.
  Plan(std::shared_ptr<Engine> engine, int input_count);

  const Engine& engine() const { return *engine_; }
  // For the small arrays that steps keep, such as a bias.
  WeightStore& store() { return store_; }
  bool is_sealed() const { return sealed_; }
  int output_count() const { return static_cast<int>(outputs_.size()); }

  int add_constant(Tensor value);
  // `fallback` runs where there is no `step`, or it throws `Unsupported`. An input of -1 is absent.
  // Returns the first output.
  int add_step(Step step, Step fallback, std::vector<int> inputs, int output_count);
  // With `keep_layouts`, a result may be dense in any order of its axes.
  void seal(std::vector<int> outputs, bool keep_layouts = false);

  // Results are dense and share memory with nothing, KV caches aside. Given the positions of the outputs
  // that are `wanted`, it runs only the steps that lead to those.
  std::vector<Tensor> run(std::vector<Tensor> inputs, Monitor monitor = {},
                          const std::optional<std::vector<int>>& wanted = {}) const;
  // As the body of another plan's step. Results may be views of anything.
  std::vector<Tensor> run_body(Context& context, std::vector<Tensor> inputs) const;

 private:
  struct Entry {
    Step step, fallback;
    std::vector<int> inputs, outputs, dead;
  };

  void check_open(const std::vector<int>& values, int lowest) const;
  void assign_slots();
  std::vector<bool> steps_not_leading_to(const std::vector<int>& results) const;
  std::vector<Tensor> run_steps(Context& context, std::vector<Tensor> slots, const std::vector<int>& results,
                                const std::vector<bool>& skipped) const;
  void run_entry(const Entry& entry, Context& context, std::vector<Tensor>& slots, StepRecord* record) const;

  std::shared_ptr<Engine> engine_;
  int input_count_, value_count_, slot_count_ = 0;
  bool sealed_ = false, keep_layouts_ = false;
  WeightStore store_;
  std::vector<Tensor> constants_;
  std::vector<int> constant_values_;
  std::vector<Entry> entries_;
  std::vector<int> outputs_;
};

}  // namespace sonnx
