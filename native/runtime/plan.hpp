// Steps in order, over numbered values. Once sealed it never changes, so any number of threads may run it.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "runtime/step.hpp"

namespace sonnx {

struct StepRecord {
  double seconds = 0;
  std::string unsupported;  // why the fallback ran instead, if it did
};

// Memory ran out in this step or, one past the last, for the outputs.
struct TooLarge : std::exception {
  explicit TooLarge(size_t at) : step(at) {}
  size_t step;
};

class Plan {
 public:
  // Values 0 to input_count - 1 are the inputs.
  Plan(const Kernels& kernels, int threads, int input_count);

  Context context() const { return {kernels_, *arena_, threads_}; }
  WeightStore& store() { return store_; }
  bool is_sealed() const { return sealed_; }

  int add_constant(Tensor value);
  // `fallback` runs where there is no `step` or it declines. An input of -1 is absent. Returns the first output.
  int add_step(Step step, Step fallback, std::vector<int> inputs, int output_count);
  // With `keep_layouts`, a result may be dense in any order of its axes.
  void seal(std::vector<int> outputs, bool keep_layouts = false);

  // Results are dense, and share memory with nothing. `poll` is called now and then, and may throw.
  std::vector<Tensor> run(const std::vector<Tensor>& inputs, const std::function<void()>& poll,
                          std::vector<StepRecord>* records) const;

 private:
  struct Entry {
    Step step, fallback;
    std::vector<int> inputs, outputs, dead;
  };

  void check_open(const std::vector<int>& values, int lowest) const;
  void assign_slots();
  void run_entry(const Entry& entry, Context& context, std::vector<Tensor>& slots, StepRecord* record) const;

  const Kernels& kernels_;
  int threads_, input_count_, value_count_, slot_count_ = 0;
  bool sealed_ = false, keep_layouts_ = false;
  std::shared_ptr<Arena> arena_ = std::make_shared<Arena>();
  WeightStore store_;
  std::vector<Tensor> constants_;
  std::vector<int> constant_values_;
  std::vector<Entry> entries_;
  std::vector<int> outputs_;
};

}  // namespace sonnx
