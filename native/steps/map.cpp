// A chain of elementwise operations in float32, run on parts small enough to stay in the first-level cache.
// The program reads like "sub 0 1; mul 3 2": inputs are numbered first, then the result of each operation.
#include <sstream>

#include "runtime/step.hpp"
#include "runtime/tiling.hpp"

namespace sonnx {
namespace {

constexpr int kPartSize = 512, kMostInputs = Tiling::kMostOperands - 1, kMostValues = 36;

struct Instruction {
  Op op;
  int operands[3];
};

class Map {
 public:
  explicit Map(const Settings& settings) : type_(settings.type("type")) {
    const int64_t inputs = settings.integer("inputs");
    require(inputs > 0 && inputs <= kMostInputs, "1 to 12 inputs");
    require(widens(type_) && type_ != Type::i32 && type_ != Type::e8m0, "a type that floats convert to");
    inputs_ = static_cast<int>(inputs);
    std::istringstream program(settings.text("program"));
    for (std::string line; std::getline(program, line, ';');) add(line);
  }

  void operator()(Context& context, Values& v) const {
    Dims shape;
    for (int i = 0; i < inputs_; ++i) {
      require(widens(v[i].type), "a type that converts to float32");
      shape = broadcast_shapes(shape, v[i].shape);
    }
    // The result takes the layout of the first input that is as large.
    Dims order = Dims::counting(shape.size()), strides[kMostInputs];
    const Dims* operands[kMostInputs + 1] = {};
    for (int i = inputs_ - 1; i >= 0; --i) {
      if (v[i].shape == shape) order = v[i].memory_order();
    }
    // One of another layout is transposed whole, which is quicker than gathering it.
    std::vector<Tensor> transposed;
    const Tensor* inputs[kMostInputs] = {};
    for (int i = 0; i < inputs_; ++i) {
      inputs[i] = &v[i];
      if (shape.size() > 1 && v[i].shape == shape && shape[order[-1]] > 1 && v[i].strides[order[-1]] > 1) {
        transposed.reserve(inputs_);
        inputs[i] = &transposed.emplace_back(context.allocate(v[i].type, shape, order));
        context.copy(v[i], *inputs[i]);
      }
      strides[i] = inputs[i]->broadcast(shape).strides;
      operands[i] = &strides[i];
    }
    const Tensor y = context.allocate(type_, shape, order);
    operands[inputs_] = &y.strides;
    const Tiling tiling(shape, order, operands, inputs_ + 1, kPartSize);
    context.ranges(tiling.count(), tiling.part_size() * cost_, [&](int64_t first, int64_t last, int) {
      run_parts(context.kernels, inputs, y, tiling, first, last);
    });
    v.set(y);
  }

 private:
  void add(const std::string& line) {
    std::istringstream words(line);
    std::string name;
    words >> name;
    Instruction instruction{op_named(name), {}};
    const int defined = inputs_ + static_cast<int>(program_.size());
    require(defined < kMostValues, "a shorter program");
    for (int i = 0; i < arity_of(instruction.op); ++i) {
      int& operand = instruction.operands[i];
      require(words >> operand && operand >= 0 && operand < defined, "operands that are defined");
    }
    cost_ += instruction.op >= Op::exp && instruction.op < Op::add ? 2 : 1;
    program_.push_back(instruction);
  }

  void run_parts(const Kernels& kernels, const Tensor* const* inputs, const Tensor& y, const Tiling& tiling,
                 int64_t first, int64_t last) const {
    alignas(64) float space[kMostValues][kPartSize];
    const float* values[kMostValues] = {};
    bool is_scalar[kMostInputs] = {};
    for (int i = 0; i < inputs_; ++i) {
      is_scalar[i] = inputs[i]->count() == 1;
      if (is_scalar[i]) kernels.widen(inputs[i]->data, inputs[i]->type, 1, 0, tiling.part_size(), 0, space[i]);
      values[i] = space[i];
    }
    for (int64_t index = first; index < last; ++index) {
      const Tiling::Part part = tiling.part(index);
      const int64_t count = part.rows * part.columns;
      for (int i = 0; i < inputs_; ++i) {
        if (is_scalar[i]) continue;
        const Tensor& x = *inputs[i];
        const char* from = x.at(tiling.offset(part, i));
        const bool in_a_row = tiling.stride(i) == 1 && (part.rows == 1 || tiling.row_stride(i) == part.columns);
        values[i] = in_a_row && x.type == Type::f32 ? reinterpret_cast<const float*>(from) : space[i];
        if (values[i] != space[i]) continue;
        kernels.widen(from, x.type, in_a_row ? 1 : part.rows, tiling.row_stride(i), in_a_row ? count : part.columns,
                      tiling.stride(i), space[i]);
      }
      char* to = y.at(tiling.offset(part, inputs_));
      int defined = inputs_;
      for (const Instruction& step : program_) {
        const bool is_result = &step == &program_.back() && type_ == Type::f32;
        float* result = is_result ? reinterpret_cast<float*>(to) : space[defined];
        kernels.map(step.op, values[step.operands[0]], values[step.operands[1]], values[step.operands[2]], count,
                    result);
        values[defined++] = result;
      }
      if (program_.empty() || type_ != Type::f32) kernels.narrow(values[defined - 1], count, type_, to);
    }
  }

  Type type_;
  int inputs_ = 0;
  int64_t cost_ = 1;
  std::vector<Instruction> program_;
};

const StepKind kind{"map", [](const Settings& settings) -> Step { return Map(settings); }};

}  // namespace
}  // namespace sonnx
