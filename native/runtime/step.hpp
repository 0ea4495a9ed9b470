// A step is built once from its settings, never changes, and works out its own shapes in every call.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "runtime/context.hpp"

namespace sonnx {

// A step's named numbers, arrays and words. Arrays are only lent: a step copies what it keeps.
class Settings {
 public:
  Settings(Context& build_context, WeightStore& weight_store) : context(build_context), store(weight_store) {}

  bool has(const std::string& name) const { return tensors.count(name) + texts.count(name) > 0; }
  const Tensor& tensor(const std::string& name) const;
  int64_t integer(const std::string& name, int64_t otherwise = 0) const;
  Dims integers(const std::string& name) const { return has(name) ? tensor(name).integers() : Dims{}; }
  float number(const std::string& name, float otherwise = 0) const;
  std::string text(const std::string& name, const std::string& otherwise = "") const;
  Type type(const std::string& name) const { return type_named(text(name, "float32")); }

  Context& context;
  WeightStore& store;
  std::map<std::string, Tensor> tensors;
  std::map<std::string, std::string> texts;
};

// The values that a step reads and writes in one call.
class Values {
 public:
  // An input is a place among the slots, -1 if it is absent, or -2 - i for constant i.
  Values(std::vector<Tensor>& slots, const std::vector<Tensor>& constants, const std::vector<int>& inputs,
         const std::vector<int>& outputs)
      : slots_(slots), constants_(constants), inputs_(inputs), outputs_(outputs) {}

  int size() const { return static_cast<int>(inputs_.size()); }
  int output_count() const { return static_cast<int>(outputs_.size()); }
  bool has(int i) const { return i < size() && inputs_[i] != -1; }
  const Tensor& any(int i) const {
    require(has(i), "more inputs");
    return inputs_[i] >= 0 ? slots_[inputs_[i]] : constants_[-2 - inputs_[i]];
  }
  const Tensor& operator[](int i) const {
    require(any(i).type != Type::opaque, "a tensor of numbers");
    return any(i);
  }
  void set(Tensor result, int i = 0) {
    if (i < output_count()) slots_[outputs_[i]] = std::move(result);
  }

 private:
  std::vector<Tensor>& slots_;
  const std::vector<Tensor>& constants_;
  const std::vector<int>&inputs_, &outputs_;
};

using Step = std::function<void(Context&, Values&)>;
using StepMaker = Step (*)(const Settings&);

// Defining one at namespace scope makes a kind of step known by name.
struct StepKind {
  StepKind(const char* name, StepMaker maker) noexcept;
};

Step make_step(const std::string& kind, const Settings& settings);
std::vector<std::string> step_kinds();
Op op_named(const std::string& name);
inline int arity_of(Op op) { return 1 + (op >= Op::add) + (op >= Op::clip); }

}  // namespace sonnx
