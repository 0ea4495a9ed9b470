// A step is built once from its settings, never changes, and works out its own shapes in every call.
#pragma once

#include <any>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "runtime/context.hpp"

namespace sonnx {

// A mistake in the code that builds a step. Unlike `Unsupported`, it never leads to a fallback.
struct BadSetting : std::logic_error {
  using std::logic_error::logic_error;
};

// The place of `name` among `names`.
template <class Enum = int> Enum named(const std::string& name, std::initializer_list<const char*> names) {
  const auto* found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw BadSetting("there is no option named " + name);
  return static_cast<Enum>(found - names.begin());
}

// A step's named numbers, arrays, words and objects. Arrays are only lent: a step copies what it keeps.
class Settings {
 public:
  Settings(Context& build_context, WeightStore& weight_store) : context(build_context), store(weight_store) {}

  // A Tensor, a std::string, or a std::shared_ptr to a const object. An empty `value` is a setting left out.
  void set(const std::string& name, std::any value) { values_[name] = std::move(value); }

  bool has(const std::string& name) const { return find(name) != nullptr; }
  const Tensor& tensor(const std::string& name) const;
  int64_t integer(const std::string& name, int64_t otherwise = 0) const;
  bool flag(const std::string& name) const { return integer(name) != 0; }
  Dims integers(const std::string& name) const { return has(name) ? tensor(name).integers() : Dims{}; }
  float number(const std::string& name, float otherwise = 0) const;
  std::string text(const std::string& name, const std::string& otherwise = "") const;
  Type type(const std::string& name) const { return type_named(text(name, "float32")); }
  template <class T> std::shared_ptr<const T> object(const std::string& name) const {
    return get<std::shared_ptr<const T>>(name);
  }

  // Throws for a setting that nothing has asked for, which would otherwise be ignored.
  void check_all_read(const std::string& reader) const;

  Context& context;
  WeightStore& store;

 private:
  const std::any* find(const std::string& name) const;
  template <class T> const T& get(const std::string& name) const {
    const T* value = std::any_cast<T>(find(name));
    if (!value) throw BadSetting("the setting " + name + " is missing, or of another type");
    return *value;
  }

  std::map<std::string, std::any> values_;
  mutable std::set<std::string> read_;
};

// The values that a step reads and writes in one call.
class Values {
 public:
  // An input is a place among the slots, -1 if it is absent, or -2 - i for constant i.
  Values(std::vector<Tensor>& slots, const std::vector<Tensor>& constants, const std::vector<int>& inputs,
         const std::vector<int>& outputs, const std::vector<int>& dead)
      : slots_(slots), constants_(constants), inputs_(inputs), outputs_(outputs), dead_(dead) {}

  int size() const { return static_cast<int>(inputs_.size()); }
  int output_count() const { return static_cast<int>(outputs_.size()); }
  bool has(int i) const { return i < size() && inputs_[i] != -1; }
  const Tensor& any(int i) const {
    require(has(i), "more inputs");
    if (!widened_.empty() && widened_[i].storage) return widened_[i];
    return inputs_[i] >= 0 ? slots_[inputs_[i]] : constants_[-2 - inputs_[i]];
  }
  const Tensor& operator[](int i) const {
    require(any(i).type != Type::opaque, "a tensor of at most 8 axes, of a type that native steps take");
    return any(i);
  }
  void set(Tensor result, int i = 0) {
    if (i < output_count()) slots_[outputs_[i]] = std::move(result);
  }
  // Leaves an input to the step, if nothing reads it later. Not even the step's fallback can read it after that.
  void release(int i);
  // From here on, inputs from a narrow KV cache are read as the graph declares them.
  void widen_inputs(Context& context);
  // For a step that only moves elements. What it copied out of a narrow KV cache gets its declared type.
  void widen_copies(Context& context);

 private:
  std::vector<Tensor>& slots_;
  const std::vector<Tensor>& constants_;
  const std::vector<int>&inputs_, &outputs_, &dead_;
  std::vector<Tensor> widened_;
};

using Step = std::function<void(Context&, Values&)>;
using StepMaker = Step (*)(const Settings&);

// How a step meets the float16 of a narrow KV cache.
enum class Reads : uint8_t {
  as_declared,  // it gets a copy in float32
  as_view,      // its results are views or copies of its first input
  as_stored,    // it looks after `Tensor::declared_type` itself
};

// Defining one at namespace scope makes a kind of step known by name.
struct StepKind {
  StepKind(const char* name, StepMaker maker, Reads reads = Reads::as_declared) noexcept;
};

Step make_step(const std::string& kind, const Settings& settings);
std::vector<std::string> step_kinds();
Op op_named(const std::string& name);
inline int arity_of(Op op) { return 1 + (op >= Op::add) + (op >= Op::clip); }

}  // namespace sonnx
