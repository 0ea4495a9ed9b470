#include "gemm/gemm.hpp"

namespace sonnx {
namespace {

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

Gemm::Gemm(const Settings& settings, std::shared_ptr<const Weights> weights, int64_t repeats)
    : weights_(std::move(weights)),
      epilogue_(weights_ ? make_epilogue(settings, *weights_, repeats) : make_integer_epilogue(settings)),
      place_(settings),
      quantize_a_(settings.flag("quantize_a")) {
  if (weights_) check_weights(settings.context, *weights_, quantize_a_);
  require((weights_ || !quantize_a_) && (repeats == 1 || !place_.is_given()), "settings that go together");
}

Gemm Gemm::with(Weights weights) const {
  Gemm gemm = *this;
  gemm.epilogue_.column_total = weights.column_total;
  gemm.epilogue_.weight_zero = weights.weight_zero;
  gemm.weights_ = std::make_shared<const Weights>(std::move(weights));
  return gemm;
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
  require(!weights_ || weights_->are_integers() ? is_byte(x.type) : is_float(x.type), "an input of the weights' kind");
  if (weights_ && weights_->kind == Weights::Kind::bfloat16) {
    require(x.type == Type::bf16, "bfloat16");
    return x;
  }
  if (x.type == Type::i8) return sign_flipped(context, x);
  return x.type == Type::u8 ? x : context.floats(x);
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

Gemm::Output Gemm::output(Context& context, const Values& v, const Dims& shape, const Dims& order) const {
  require(v.has(kOperand) == reads(epilogue_, Source::operand) && v.has(kScale) == reads(epilogue_, Source::scale),
          "the inputs that the epilogue reads");
  const Type type = epilogue_.table ? epilogue_.table_type : epilogue_.output_type;
  Output output{place_.allocate(context, v, kNeighbour, type, shape, order), {}, shape[order[-1]]};
  if (v.has(kOperand)) {
    const bool is_plain = epilogue_.operand_zero == 0 && epilogue_.operand_scale == 1;
    require(is_byte(v[kOperand].type) || (is_float(v[kOperand].type) && is_plain), "an operand of floats or bytes");
    output.operand = context.dense(v[kOperand].broadcast(shape).permuted(order));
  }
  return output;
}

Gemm::Call Gemm::call(Context& context, const Values& v, const Output& output) const {
  Call call{epilogue_, {}, {}};
  Epilogue& epilogue = call.epilogue;
  epilogue.output = output.y.data;
  epilogue.stride = place_.stride(output.columns);
  epilogue.operand = output.operand.data;
  epilogue.operand_type = output.operand.type;
  epilogue.operand_stride = output.columns;
  epilogue.input_zero = zero_of(v);
  const int64_t columns = weights_->all_columns();
  const auto by_column = [&](Input input, Type type) {
    Tensor padded = context.allocate(type, {columns + context.kernels.panel});
    std::fill_n(padded.as<int32_t>(), padded.count(), 0);
    if (!v.has(input)) return padded;
    const Dims shape{columns / output.columns, output.columns};
    context.copy(context.reshaped(v[input], {v[input].count()}).broadcast(shape),
                 {type, shape, {output.columns, 1}, padded.data, nullptr});
    return padded;
  };
  if (v.has(kScale)) {
    call.scale = by_column(kScale, Type::f32);
    repeat_into_padding(call.scale.data, 4, columns, context.kernels.panel);
    bind_scale(epilogue, call.scale.as<float>());
  }
  if (v.has(kOffset) || (weights_->are_integers() && !epilogue.offset)) {
    require(weights_->are_integers(), "an offset for integer sums only");
    call.offset = by_column(kOffset, Type::i32);
    auto* offset = call.offset.as<uint32_t>();
    for (int64_t c = 0; c < columns; ++c)
      offset[c] += epilogue.offset ? epilogue.offset[c] : 0U - weights_->column_excess[c];
    repeat_into_padding(offset, 4, columns, context.kernels.panel);
    epilogue.offset = call.offset.as<int32_t>();
  }
  return call;
}

Tensor Gemm::operator()(Context& context, const Values& v, const Rows& rows, const Dims& shape,
                        const Dims& order) const {
  const Output made = output(context, v, shape, order);
  if (made.y.count() > 0) run_gemm(context, *weights_, rows, quantize_a_, call(context, v, made).epilogue);
  return made.y;
}

}  // namespace sonnx
