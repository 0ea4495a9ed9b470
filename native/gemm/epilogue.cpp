#include "gemm/epilogue.hpp"

#include <sstream>

#include "gemm/weights.hpp"

namespace sonnx {
namespace {

using Source = EpilogueOp::Source;

EpilogueOp parse_op(const std::string& line, const Settings& settings, int64_t columns, int64_t repeats) {
  std::istringstream words(line);
  std::string name, b, c, surplus;
  words >> name >> b >> c >> surplus;
  EpilogueOp parsed{op_named(name), Source::number, false, 0, 0, 0, nullptr};
  if (!surplus.empty() || 1 + !b.empty() + !c.empty() != arity_of(parsed.op) + (parsed.op == Op::copy))
    throw BadSetting("wrong arguments in the epilogue's " + line);
  const auto number = [&](const std::string& key) {
    require(settings.tensor(key).count() == 1, "one number");
    return settings.number(key);
  };
  const auto position = [&](const std::string& key) {
    int found = -1;
    if (!(std::istringstream(key.substr(1)) >> found) || found < 0)
      throw BadSetting("no position in the epilogue's " + line);
    return found;
  };
  if (!c.empty() && c[0] == '@') {
    parsed.c_position = position(c);
  } else if (!c.empty()) {
    parsed.c = number(c);
  }
  if (b.empty()) return parsed;
  if (b == "operand" || b == "scale") {
    parsed.source = b == "scale" ? Source::scale : Source::operand;
  } else if (b[0] == '@') {
    parsed.source = Source::earlier;
    parsed.position = position(b);
  } else if (settings.tensor(b).rank() == 0) {
    parsed.b = number(b);
  } else {
    require(columns > 0, "one number");
    parsed.source = Source::column;
    parsed.column = reinterpret_cast<const float*>(by_column(settings, b, Type::f32, columns, repeats));
  }
  return parsed;
}

CommonEpilogue match_common(const Epilogue& e) {
  const EpilogueOp *next = e.ops, *end = e.ops + e.op_count;
  const auto is = [&](int ahead, Op op, Source source = Source::number) {
    return ahead < end - next && next[ahead].op == op && next[ahead].source == source && next[ahead].c_position < 0;
  };
  CommonEpilogue common{};
  if (is(0, Op::mul, Source::column) || is(0, Op::mul, Source::scale)) common.scale = next++->column;
  if (is(0, Op::add, Source::column)) common.bias = next++->column;
  if (is(0, Op::clip) && is(1, Op::round) && is(2, Op::mul)) {
    common.requantizes = true;
    common.inner_low = next[0].b;
    common.inner_high = next[0].c;
    common.inner_scale = next[2].b;
    next += 3;
  }
  if (is(0, Op::add, Source::operand)) {
    common.adds_operand = true;
    ++next;
  }
  if (is(0, Op::clip)) {
    common.clips = true;
    common.low = next->b;
    common.high = next++->c;
  }
  if (is(0, Op::quantize)) {
    common.quantizes = true;
    common.divisor = next->b;
    common.zero = next++->c;
  }
  common.matches = next == end;
  return common;
}

Epilogue parse(const Settings& settings, bool of_integers, int64_t columns, int64_t repeats) {
  Epilogue e{};
  std::istringstream program(settings.text("epilogue"));
  for (std::string line; std::getline(program, line, ';');) {
    require(e.op_count < Epilogue::kMostOps, "a shorter epilogue");
    const EpilogueOp& op = e.ops[e.op_count++] = parse_op(line, settings, columns, repeats);
    require(std::max(op.position, op.c_position) < e.op_count, "an earlier value");
    if (op.source == Source::earlier) e.ops[op.position].keeps_x = true;
    if (op.c_position >= 0) e.ops[op.c_position].keeps_x = true;
  }
  e.common = match_common(e);
  e.kernels = &settings.context.kernels;

  e.operand_zero = settings.number("operand_zero");
  e.operand_scale = settings.number("operand_scale", 1);
  e.output_type = settings.type("output_type");
  e.stride = e.operand_stride = columns;
  if (settings.has("table")) {
    require(is_byte(e.output_type) && is_byte(settings.tensor("table").type), "a table from bytes to bytes");
    e.table_type = settings.tensor("table").type;
    e.table = reinterpret_cast<const uint8_t*>(by_column(settings, "table", e.table_type, 256));
  }
  const bool stores_sums = of_integers && e.output_type == Type::i32 && e.op_count == 0;
  require(is_float(e.output_type) || is_byte(e.output_type) || stores_sums, "an output of floats, bytes or plain sums");
  return e;
}

}  // namespace

Epilogue make_epilogue(const Settings& settings, const Weights& weights, int64_t repeats) {
  const int64_t columns = weights.all_columns();
  Epilogue e = parse(settings, weights.are_integers(), columns, repeats);
  auto* offset = reinterpret_cast<uint32_t*>(by_column(settings, "offset", Type::i32, columns, repeats));
  require(weights.are_integers() == (offset != nullptr), "an offset for integer sums only");
  for (int64_t c = 0; offset && c < columns; ++c) offset[c] -= weights.column_excess[c];
  if (offset) repeat_into_padding(offset, 4, columns, weights.target->panel);
  e.offset = reinterpret_cast<const int32_t*>(offset);
  e.column_total = weights.column_total;
  e.weight_zero = weights.weight_zero;
  return e;
}

Epilogue make_integer_epilogue(const Settings& settings) { return parse(settings, true, 0, 1); }

void bind_scale(Epilogue& e, const float* by_column) {
  for (EpilogueOp& op : e.ops) {
    if (op.source == Source::scale) op.column = by_column;
  }
  e.common = match_common(e);
}

}  // namespace sonnx
