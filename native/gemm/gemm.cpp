#include "gemm/gemm.hpp"

namespace sonnx {
namespace {

constexpr int kOperand = 1, kZeroPoint = 2, kScale = 3;

bool is_activation_type(Type type) { return is_float(type) || is_byte(type); }

}  // namespace

void Rows::locate(int64_t first, int count, int64_t group, const char** starts) const {
  const int64_t run = shape.size() ? shape[-1] : 1, step = shape.size() ? strides[-1] : 0;
  for (int i = 0; i < count;) {
    const char* at = data + group * group_stride + offset_of(first + i, shape, strides);
    for (int64_t left = run - (first + i) % run; left > 0 && i < count; --left, at += step) starts[i++] = at;
  }
}

Gemm::Gemm(const Settings& settings)
    : weights_(settings.object<Weights>("weights")), w4a8_(settings.integer("round_rows") != 0) {
  if (weights_->target != &settings.context.kernels) throw BadSetting("the weights are packed for another target");
  const int64_t columns = weights_->all_columns();
  const bool integers = weights_->kind == Weights::Kind::integers;
  const BlockFormat& format = weights_->format;
  const bool nibbles = format.codes == Type::e2m1 || format.codes == Type::u4;
  require(!w4a8_ || (nibbles && (format.block == 16 || format.block == 32)), "4-bit weights in blocks of 16 or 32");
  require(weights_->kind == Weights::Kind::depthwise || integers == settings.has("offset"),
          "an offset for integer sums only");
  Epilogue& f = epilogue_;
  auto* offset = reinterpret_cast<uint32_t*>(by_column(settings, "offset", Type::i32, columns));
  for (int64_t c = 0; c < columns && weights_->column_excess; ++c) offset[c] -= weights_->column_excess[c];
  f.offset = reinterpret_cast<const int32_t*>(offset);
  f.column_total = weights_->column_total;
  f.weight_zero = weights_->weight_zero;
  f.scale = reinterpret_cast<const float*>(by_column(settings, "scale", Type::f32, columns));
  f.bias = reinterpret_cast<const float*>(by_column(settings, "bias", Type::f32, columns));
  f.rounded = settings.type("rounded");
  f.round_before_bias = settings.integer("round_before_bias") != 0;
  f.inner_low = settings.number("inner_low");
  f.inner_high = settings.number("inner_high");
  f.inner_scale = settings.number("inner_scale");
  f.operand_zero = settings.number("operand_zero");
  f.operand_scale = settings.number("operand_scale");
  f.operand_multiplies = settings.integer("operand_multiplies") != 0;
  f.activation = op_named(settings.text("activation", "copy"));
  f.low = settings.number("low");
  f.high = settings.number("high");
  f.divisor = settings.number("divisor");
  f.output_zero = settings.number("output_zero");
  f.output_type = settings.type("output_type");
  f.stride = columns;
  require(is_float(f.rounded), "a float type to round to");
  require(is_activation_type(f.output_type) || (f.offset && f.output_type == Type::i32),
          "an output of floats, bytes or sums");
}

int32_t Gemm::zero_of(const Values& v) {
  require(!v.has(kZeroPoint) || (v[kZeroPoint].count() == 1 && v[kZeroPoint].type == v[0].type),
          "one zero point, of the input's type");
  return static_cast<int32_t>(v.has(kZeroPoint) ? v[kZeroPoint].integer(0) : 0) + (v[0].type == Type::i8 ? 128 : 0);
}

Tensor Gemm::as_operand(Context& context, const Tensor& x) const {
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
  if (weights_->kind != Weights::Kind::integers || !kernel.convert_a) return x;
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
  Epilogue f = epilogue_;
  Tensor y = context.allocate(f.output_type, shape, order), operand, scale;
  f.output = y.data;
  const int32_t zero = zero_of(v);
  f.input_zero = zero;
  if (v.has(kOperand)) {
    require(is_activation_type(v[kOperand].type), "an operand of floats or bytes");
    operand = context.dense(v[kOperand].broadcast(shape).permuted(order));
    f.operand = operand.data;
    f.operand_type = operand.type;
  }
  if (v.has(kScale)) {
    const int64_t columns = weights_->all_columns();
    scale = context.allocate(Type::f32, {columns + context.kernels.panel});
    std::fill_n(scale.as<float>() + columns, context.kernels.panel, 0);
    context.copy(v[kScale].broadcast({columns}), scale.sliced(0, 0, columns));
    f.scale = scale.as<float>();
  }
  if (y.count() > 0) run_gemm(context, *weights_, rows, zero, w4a8_, f);
  return y;
}

}  // namespace sonnx
