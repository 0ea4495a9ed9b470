// A chain of elementwise operations in float32, run on parts small enough to stay in the first-level cache.
// The program reads like "sub 0 1; mul 3 2": inputs are numbered first, then the result of each operation.
// The last value is the output. Those that "also" lists are further outputs, of float32.
#include <array>
#include <numeric>
#include <optional>
#include <sstream>

#include "runtime/tiling.hpp"
#include "steps/quantization.hpp"

namespace sonnx {
namespace {

constexpr int kMostInputs = Tiling::kMostOperands - 1, kMostValues = 36;
constexpr int kSmallestPart = 512, kLargestPart = 2048, kCachedFloats = 5120;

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
    also_ = settings.integers("also");
    const int64_t last = inputs_ + static_cast<int64_t>(program_.size()) - 1;
    for (const int64_t value : also_)
      require(
          type_ == Type::f32 && value >= inputs_ && value < last && std::count(also_.begin(), also_.end(), value) == 1,
          "distinct results of earlier operations, in float32");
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
    Call call = call_of(context.kernels, inputs, strides, shape, order);
    std::vector<Tensor> others;
    for (const int64_t value : also_)
      call.output[value] = others.emplace_back(context.allocate(Type::f32, shape, order)).as<float>();
    if (type_ == Type::f32 && !program_.empty()) call.output[inputs_ + program_.size() - 1] = y.as<float>();
    const Tiling tiling(shape, order, operands, inputs_ + 1, call.part_size);
    context.ranges(tiling.count(), tiling.part_size() * cost_,
                   [&](int64_t first, int64_t last, int) { run_parts(context.kernels, call, y, tiling, first, last); });
    v.set(y);
    for (int i = 0; i < also_.size(); ++i) v.set(others[i], i + 1);
  }

 private:
  // Bytes with one scale are dequantized as they are read and quantized as they are written, in place of those
  // instructions.
  struct Call {
    const Tensor* const* inputs;
    int read_into[kMostInputs];  // the value that an input becomes, or -1 if nothing needs it
    Quantization of_input[kMostInputs], of_output;
    bool is_done[kMostValues];  // values that no instruction has to make
    bool quantizes;
    int place[kMostValues];      // among the parts that are kept
    float* output[kMostValues];  // null unless an instruction writes straight to an output
    int part_size;
  };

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
      ++reads_[operand];
    }
    cost_ += instruction.op >= Op::exp && instruction.op < Op::add ? 2 : 1;
    program_.push_back(instruction);
  }

  // Of an instruction whose other operands are a scale, and perhaps a zero point, for the whole tensor.
  std::optional<Quantization> scale_in(const Kernels& kernels, const Instruction& step,
                                       const Tensor* const* inputs) const {
    float numbers[3] = {};
    for (int i = 1; i < arity_of(step.op); ++i) {
      const int operand = step.operands[i];
      if (operand >= inputs_ || inputs[operand]->count() != 1) return {};
      kernels.widen(inputs[operand]->data, inputs[operand]->type, 1, 0, 1, 0, numbers + i);
    }
    const Quantization q{numbers[1], numbers[2]};
    return is_ordinary(q) ? std::optional(q) : std::nullopt;
  }

  Call call_of(const Kernels& kernels, const Tensor* const* inputs, const Dims* strides, const Dims& shape,
               const Dims& order) const {
    Call call{};
    call.inputs = inputs;
    int reads[kMostValues];
    std::copy_n(reads_, kMostValues, reads);
    std::iota(call.read_into, call.read_into + inputs_, 0);
    int64_t innermost = -1;
    for (const int64_t axis : order) innermost = shape[axis] > 1 ? axis : innermost;
    const int count = inputs_ + static_cast<int>(program_.size());
    for (int value = inputs_; value < count && innermost >= 0 && also_.size() == 0; ++value) {
      const Instruction& step = program_[value - inputs_];
      const int x = step.operands[0];
      const bool reads_bytes = (step.op == Op::dequantize || step.op == Op::mul) && x < inputs_ && reads_[x] == 1 &&
                               is_byte(inputs[x]->type) && strides[x][innermost] == 1 && value + 1 < count;
      const bool writes_bytes = (step.op == Op::quantize || step.op == Op::div) && value + 1 == count && is_byte(type_);
      const auto q = reads_bytes || writes_bytes ? scale_in(kernels, step, inputs) : std::nullopt;
      if (!q) continue;
      (reads_bytes ? call.of_input[x] : call.of_output) = *q;
      if (reads_bytes) call.read_into[x] = value;
      call.quantizes = writes_bytes;
      call.is_done[value] = true;
      for (int i = 1; i < arity_of(step.op); ++i) --reads[step.operands[i]];
    }
    int kept = 0;
    for (int i = 0; i < inputs_; ++i) {
      if (reads[i] == 0 && !program_.empty()) call.read_into[i] = -1;
      if (call.read_into[i] >= 0) call.place[call.read_into[i]] = kept++;
    }
    for (int value = inputs_; value < count; ++value) {
      if (!call.is_done[value]) call.place[value] = kept++;
    }
    call.part_size = std::clamp(kCachedFloats / std::max(kept, 1) / 128 * 128, kSmallestPart, kLargestPart);
    return call;
  }

  // Returns where the floats are: in `space`, unless they can be read where they lie.
  static const float* read(const Kernels& kernels, const Call& call, int i, const char* from, const Tiling& tiling,
                           const Tiling::Part& part, float* space) {
    const Type type = call.inputs[i]->type;
    const bool in_a_row = tiling.stride(i) == 1 && (part.rows == 1 || tiling.row_stride(i) == part.columns);
    if (in_a_row && type == Type::f32) return reinterpret_cast<const float*>(from);
    const int64_t rows = in_a_row ? 1 : part.rows, length = in_a_row ? part.rows * part.columns : part.columns;
    if (call.read_into[i] == i) {
      kernels.widen(from, type, rows, tiling.row_stride(i), length, tiling.stride(i), space);
      return space;
    }
    for (int64_t r = 0; r < rows; ++r)
      kernels.dequantize(from + r * tiling.row_stride(i), type, length, call.of_input[i], space + r * length);
    return space;
  }

  void run_parts(const Kernels& kernels, const Call& call, const Tensor& y, const Tiling& tiling, int64_t first,
                 int64_t last) const {
    alignas(64) float space[kMostValues * kSmallestPart];
    const auto space_of = [&](int value) { return space + int64_t{call.place[value]} * call.part_size; };
    const float* values[kMostValues] = {};
    // An input that is broadcast, such as a bias or a gate, is read again only when its part changes.
    struct {
      const char* from;
      int64_t rows, columns;
    } held[kMostInputs] = {};
    for (int64_t index = first; index < last; ++index) {
      const Tiling::Part part = tiling.part(index);
      const int64_t count = part.rows * part.columns;
      for (int i = 0; i < inputs_; ++i) {
        const int value = call.read_into[i];
        if (value < 0) continue;
        const Tensor& x = *call.inputs[i];
        const char* from = x.count() == 1 ? x.data : x.at(tiling.offset(part, i));
        if (from == held[i].from && part.rows <= held[i].rows && part.columns == held[i].columns) continue;
        held[i] = {from, part.rows, part.columns};
        values[value] = read(kernels, call, i, from, tiling, part, space_of(value));
      }
      const int64_t offset = tiling.offset(part, inputs_);
      char* to = y.at(offset);
      int value = inputs_;
      for (const Instruction& step : program_) {
        if (!call.is_done[value]) {
          float* result = call.output[value] ? call.output[value] + offset : space_of(value);
          kernels.map(step.op, values[step.operands[0]], values[step.operands[1]], values[step.operands[2]], count,
                      result);
          values[value] = result;
        }
        ++value;
      }
      if (call.quantizes) {
        kernels.quantize(values[program_.back().operands[0]], count, call.of_output, type_, to);
      } else if (program_.empty() || type_ != Type::f32) {
        kernels.narrow(values[value - 1], count, type_, to);
      }
    }
  }

  Type type_;
  int inputs_ = 0, reads_[kMostValues] = {};
  int64_t cost_ = 1;
  std::vector<Instruction> program_;
  Dims also_;
};

// Replaces each byte by that entry of the 256 in "table".
Step look_up(const Settings& settings) {
  const Tensor table = settings.context.copied(settings.tensor("table"));
  require(is_byte(table.type) && table.shape == Dims{256}, "a table of 256 bytes");
  std::array<uint8_t, 256> entries{};
  std::copy_n(table.as<uint8_t>(), entries.size(), entries.begin());
  return [entries, type = table.type](Context& context, Values& v) {
    constexpr int64_t kPart = 1024;
    require(is_byte(v[0].type), "bytes");
    const Dims order = v[0].memory_order();
    const Tensor x = context.dense(v[0].permuted(order)), y = context.allocate(type, v[0].shape, order);
    context.ranges(divide_up(x.count(), kPart), kPart / 4, [&](int64_t first, int64_t last, int) {
      const int64_t start = first * kPart, count = std::min(last * kPart, x.count()) - start;
      context.kernels.look_up(entries.data(), x.as<uint8_t>() + start, 1, 0, count, y.as<uint8_t>() + start);
    });
    v.set(y);
  };
}

const StepKind kinds[] = {{"map", [](const Settings& settings) -> Step { return Map(settings); }},
                          {"look_up", look_up}};

}  // namespace
}  // namespace sonnx
