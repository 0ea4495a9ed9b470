#include "gemm/gemm.hpp"

namespace sonnx {
namespace {

constexpr int kOperand = 1, kZeroPoint = 2, kScale = 3;

using Source = EpilogueOp::Source;

bool reads(const Epilogue& epilogue, Source source) {
  return std::any_of(epilogue.ops, epilogue.ops + epilogue.op_count,
                     [source](const EpilogueOp& op) { return op.source == source; });
}

}  // namespace

void Rows::locate(int64_t first, int count, int64_t group, const char** starts) const {
  const int64_t run = shape.size() ? shape[-1] : 1, step = shape.size() ? strides[-1] : 0;
  for (int i = 0; i < count;) {
    const char* at = data + group * group_stride + offset_of(first + i, shape, strides);
    for (int64_t left = run - (first + i) % run; left > 0 && i < count; --left, at += step) starts[i++] = at;
  }
}

Gemm::Gemm(const Settings& settings)
    : weights_(settings.object<Weights>("weights")),
      epilogue_(make_epilogue(settings, *weights_)),
      quantize_a_(settings.flag("quantize_a")) {
  check_weights(settings.context, *weights_, quantize_a_);
}

void check_weights(const Context& context, const Weights& weights, bool quantize_a) {
  if (weights.target != &context.kernels) throw BadSetting("the weights are packed for another target");
  const BlockFormat& format = weights.format;
  const bool integers = format.codes == Type::e2m1 || format.codes == Type::u4 || format.codes == Type::i8;
  require(!quantize_a || (integers && !format.codebook && format.block >= 16),
          "weights of 4 bits or int8, in blocks of 16 or more");
}

int32_t Gemm::zero_of(const Values& v) {
  require(!v.has(kZeroPoint) || (v[kZeroPoint].count() == 1 && v[kZeroPoint].type == v[0].type),
          "one zero point, of the input's type");
  return static_cast<int32_t>(v.has(kZeroPoint) ? v[kZeroPoint].integer(0) : 0) + (v[0].type == Type::i8 ? 128 : 0);
}

Tensor Gemm::as_a(Context& context, const Tensor& x) const {
  require(epilogue_.offset ? is_byte(x.type) : is_float(x.type), "an input of the weights' kind");
  if (x.type != Type::i8) return x.type == Type::u8 ? x : context.floats(x);
  const Dims order = x.memory_order();
  const Tensor from = context.dense(x.permuted(order));
  Tensor to = context.allocate(Type::u8, x.shape, order);
  context.ranges(
      x.count(), 1, [source = from.as<uint8_t>(), target = to.as<uint8_t>()](int64_t first, int64_t last, int) {
        std::transform(source + first, source + last, target + first, [](uint8_t byte) { return byte ^ 0x80; });
      });
  return to;
}

Tensor Gemm::for_kernel(Context& context, Tensor x) const {
  const GemmKernel& kernel = context.kernels.gemm_u8s8;
  if (weights_->kind != Weights::Kind::int8 || !kernel.convert_a) return x;
  x = context.dense(x);
  // The last word of a row may reach past the end, and what it finds there must be a converted byte too.
  const int64_t slack = kernel.kr - 1;
  Tensor wide = context.allocate(kernel.a_type, {x.count() + slack});
  std::fill_n(wide.at(x.count()), slack * size_of(wide.type), 0);
  wide.shape = x.shape;
  wide.strides = dense_strides(x.shape, Dims::counting(x.rank()));
  context.ranges(x.count(), 1, [&](int64_t first, int64_t last, int) {
    kernel.convert_a(x.as<uint8_t>() + first, last - first, wide.at(first));
  });
  return wide;
}

Tensor Gemm::operator()(Context& context, const Values& v, const Rows& rows, const Dims& shape,
                        const Dims& order) const {
  Epilogue epilogue = epilogue_;
  Tensor y = context.allocate(epilogue.output_type, shape, order), operand, scale;
  epilogue.output = y.data;
  epilogue.input_zero = zero_of(v);
  require(v.has(kOperand) == reads(epilogue, Source::operand) && v.has(kScale) == reads(epilogue, Source::scale),
          "the inputs that the epilogue reads");
  if (v.has(kOperand)) {
    const bool is_plain = epilogue.operand_zero == 0 && epilogue.operand_scale == 1;
    require(is_byte(v[kOperand].type) || (is_float(v[kOperand].type) && is_plain), "an operand of floats or bytes");
    operand = context.dense(v[kOperand].broadcast(shape).permuted(order));
    epilogue.operand = operand.data;
    epilogue.operand_type = operand.type;
  }
  if (v.has(kScale)) {
    const int64_t columns = weights_->all_columns();
    scale = context.allocate(Type::f32, {columns + context.kernels.panel});
    std::fill_n(scale.as<float>() + columns, context.kernels.panel, 0);
    context.copy(v[kScale].broadcast({columns}), scale.sliced(0, 0, columns));
    bind_scale(epilogue, scale.as<float>());
  }
  if (y.count() > 0) run_gemm(context, *weights_, rows, quantize_a_, epilogue);
  return y;
}

}  // namespace sonnx
