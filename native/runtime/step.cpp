#include "runtime/step.hpp"

#include <array>

namespace sonnx {
namespace {

std::map<std::string, std::pair<StepMaker, Reads>>& makers() {
  static std::map<std::string, std::pair<StepMaker, Reads>> known;
  return known;
}

}  // namespace

const std::any* Settings::find(const std::string& name) const {
  const auto found = values_.find(name);
  if (found == values_.end()) return nullptr;
  read_.insert(name);
  return found->second.has_value() ? &found->second : nullptr;
}

void Settings::check_all_read(const std::string& reader) const {
  const auto unread =
      std::find_if(values_.begin(), values_.end(), [&](const auto& entry) { return read_.count(entry.first) == 0; });
  if (unread != values_.end()) throw BadSetting(reader + " does not read the setting " + unread->first);
}

const Tensor& Settings::tensor(const std::string& name) const {
  const auto& found = get<Tensor>(name);
  if (found.type == Type::opaque) throw Unsupported("expected numbers for " + name);
  return found;
}

int64_t Settings::integer(const std::string& name, int64_t otherwise) const {
  if (!has(name)) return otherwise;
  require(tensor(name).count() == 1, "one integer");
  return tensor(name).integer(0);
}

float Settings::number(const std::string& name, float otherwise) const {
  if (!has(name)) return otherwise;
  const Tensor& given = tensor(name);
  require(given.count() == 1, "one number");
  if (given.type == Type::f64) return static_cast<float>(*given.as<double>());
  return given.type == Type::i64 ? static_cast<float>(given.integer(0)) : *context.floats(given).as<float>();
}

std::string Settings::text(const std::string& name, const std::string& otherwise) const {
  return has(name) ? get<std::string>(name) : otherwise;
}

void Values::release(int i) {
  if (std::count(dead_.begin(), dead_.end(), inputs_[i])) slots_[inputs_[i]] = {};
}

void Values::widen_inputs(Context& context) {
  for (int i = 0; i < size(); ++i) {
    if (!has(i) || !any(i).is_narrowed()) continue;
    Tensor wide = context.floats(any(i));
    widened_.resize(size());
    widened_[i] = std::move(wide);
  }
}

void Values::widen_copies(Context& context) {
  if (!any(0).is_narrowed()) return;
  for (const int output : outputs_) {
    if (slots_[output].storage && !slots_[output].is_narrowed()) slots_[output] = context.floats(slots_[output]);
  }
}

StepKind::StepKind(const char* name, StepMaker maker, Reads reads) noexcept { makers()[name] = {maker, reads}; }

Step make_step(const std::string& kind, const Settings& settings) {
  const auto found = makers().find(kind);
  if (found == makers().end()) throw BadSetting("there is no step of kind " + kind);
  Step step = found->second.first(settings);
  settings.check_all_read("the step " + kind);
  const Reads reads = found->second.second;
  if (reads == Reads::as_stored) return step;
  return [step = std::move(step), reads](Context& context, Values& v) {
    if (reads == Reads::as_declared) v.widen_inputs(context);
    step(context, v);
    if (reads == Reads::as_view) v.widen_copies(context);
  };
}

std::vector<std::string> step_kinds() {
  std::vector<std::string> kinds;
  for (const auto& maker : makers()) kinds.push_back(maker.first);
  return kinds;
}

Op op_named(const std::string& name) {
  // In the order of `Op`.
  static constexpr std::array kNames{
      "copy",     "neg",        "abs",       "sqrt", "reciprocal", "exp",   "log",   "sin",           "cos",
      "erf",      "tanh",       "sigmoid",   "atan", "expm1",      "floor", "round", "round_float16", "round_bfloat16",
      "gelu",     "gelu_slope", "gelu_tanh", "silu", "hard_swish", "add",   "sub",   "mul",           "div",
      "pow",      "max",        "min",       "less", "less_equal", "equal", "prelu", "clip",          "select",
      "quantize", "dequantize"};
  static_assert(kNames.size() == static_cast<size_t>(Op::dequantize) + 1);
  const auto* found = std::find(kNames.begin(), kNames.end(), name);
  if (found == kNames.end()) throw BadSetting("there is no operation named " + name);
  return static_cast<Op>(found - kNames.begin());
}

}  // namespace sonnx
