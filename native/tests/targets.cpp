// Holds every instruction set to the scalar one, which the Python tests hold to the operators' definitions.
// It needs no Python, so it also runs under an emulator.
#include "platform/targets.hpp"

#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <thread>

#include "gemm/weights.hpp"
#include "runtime/plan.hpp"

namespace sonnx {
namespace {

using Texts = std::map<std::string, std::string>;
using Tensors = std::map<std::string, Tensor>;

// Settings that describe weights are packed first.
Step step_of(Engine& engine, const std::string& kind, const Texts& texts, const Tensors& tensors) {
  const std::set<std::string> packing{"kind",         "weights",     "block",       "scales",
                                      "global_scale", "zero_points", "weight_zero", "dequantized_type",
                                      "codebook",     "tile"};
  const bool has_weights = tensors.count("weights") > 0;
  Context context = engine.context();
  Settings own(context, engine.packed_weights), of_weights(context, engine.packed_weights);
  const auto set = [&](const auto& values) {
    for (const auto& [name, value] : values) (has_weights && packing.count(name) ? of_weights : own).set(name, value);
  };
  set(texts);
  set(tensors);
  if (!has_weights) return make_step(kind, own);
  const auto weights = std::make_shared<const Weights>(of_weights);
  own.set(kind == "recurrent" ? "input_weights" : "weights", weights);
  if (kind == "recurrent") own.set("state_weights", weights);
  return make_step(kind, own);
}

class Checks {
 public:
  // Floats are normal; other types take any bit pattern of `mask`.
  Tensor random(Type type, const Dims& shape, int mask = 0xFF) {
    if (is_float(type)) {
      const Tensor x = context_.allocate(Type::f32, shape);
      std::generate_n(x.as<float>(), x.count(), [&] { return 3 * std::normal_distribution<float>()(chance_); });
      return context_.narrowed(x, type);
    }
    Tensor x = context_.allocate(type, shape);
    std::generate_n(x.data, x.count() * size_of(type), [&] { return static_cast<char>(chance_() & mask); });
    return x;
  }

  Tensor list(const Dims& values) {
    Tensor x = context_.allocate(Type::i64, {values.size()});
    std::copy(values.begin(), values.end(), x.as<int64_t>());
    return x;
  }

  Tensor number(int64_t value) { return context_.reshaped(list({value}), {}); }

  // With no `tolerance`, results agree to the bit.
  void operator()(const std::string& kind, const Texts& texts, const Tensors& tensors,
                  const std::vector<Tensor>& inputs, float tolerance = 0) {
    const Tensor expected = run(available_targets()[0], kind, texts, tensors, inputs);
    for (size_t i = 1; i < available_targets().size(); ++i) {
      if (agree(run(available_targets()[i], kind, texts, tensors, inputs), expected, tolerance)) {
        ++passed;
        continue;
      }
      ++failed;
      std::printf("%s differs in %s of %s", available_targets()[i].name, kind.c_str(), name_of(inputs[0].type));
      for (const auto& [name, text] : texts) std::printf(", %s %s", name.c_str(), text.c_str());
      std::printf("\n");
    }
  }

  // Four callers share one plan, its arena and the pool.
  void concurrently(int threads, int cores) {
    const Tensor x = random(Type::f32, {200, 64});
    const auto engine = std::make_shared<Engine>(available_targets().back(), threads, cores);
    Plan plan(engine, 1);
    const Step linear =
        step_of(*engine, "linear", {{"kind", "float32"}}, {{"weights", random(Type::f32, {1, 1, 64, 64})}});
    int value = 0;
    for (const char* kind : {"softmax", "normalize"}) {
      value = plan.add_step(linear, {}, {value}, 1);
      value = plan.add_step(step_of(*engine, kind, {}, {}), {}, {value}, 1);
    }
    value = plan.add_step(step_of(*engine, "attention", {}, {}), {}, {value, value, value}, 1);
    plan.seal({value});
    const auto run_once = [&] { return plan.run({x})[0]; };
    const Tensor expected = run_once();
    std::atomic<bool> same = true;
    std::vector<std::thread> callers(4);
    for (std::thread& caller : callers) {
      caller = std::thread([&] {
        for (int i = 0; i < 50; ++i) {
          if (std::memcmp(run_once().data, expected.data, 4 * expected.count()) != 0) same = false;
        }
      });
    }
    for (std::thread& caller : callers) caller.join();
    ++(same ? passed : failed);
  }

  int passed = 0, failed = 0;

 private:
  static Tensor run(const Kernels& target, const std::string& kind, const Texts& texts, const Tensors& tensors,
                    const std::vector<Tensor>& inputs) {
    const int count = static_cast<int>(inputs.size());
    const auto engine = std::make_shared<Engine>(target, 2);
    Plan plan(engine, count);
    std::vector<int> numbers(count);
    for (int i = 0; i < count; ++i) numbers[i] = i;
    plan.seal({plan.add_step(step_of(*engine, kind, texts, tensors), {}, numbers, 1)});
    return plan.run(inputs)[0];
  }

  bool agree(const Tensor& actual, const Tensor& expected, float tolerance) {
    if (!is_float(expected.type))
      return std::memcmp(actual.data, expected.data, expected.count() * size_of(expected.type)) == 0;
    const Tensor a = context_.floats(actual), b = context_.floats(expected);
    const float *got = a.as<float>(), *wanted = b.as<float>();
    float absmax = 0;
    for (int64_t i = 0; i < b.count(); ++i)
      absmax = std::isfinite(wanted[i]) ? std::max(absmax, std::fabs(wanted[i])) : absmax;
    return std::equal(got, got + a.count(), wanted, [&](float x, float y) {
      return x == y || (std::isnan(x) && std::isnan(y)) || std::fabs(x - y) <= tolerance * absmax;
    });
  }

  std::mt19937 chance_{1};  // NOLINT(bugprone-random-generator-seed): the same cases in every run
  Engine memory_{available_targets()[0], 1};
  Context context_ = memory_.context();
};

constexpr float kFast = 4e-6F;  // only with activations rounded to int8 may targets differ

void check_gemm(Checks& check) {
  const Tensor one = check.list({1}), offset = check.random(Type::i32, {70}, 0x01);
  for (const int64_t rows : {1, 7, 29}) {
    const Tensor x = check.random(Type::f32, {rows, 96});
    check("linear", {{"kind", "float32"}, {"epilogue", "gelu; tanh; mul operand"}},
          {{"weights", check.random(Type::f32, {1, 1, 96, 70})}}, {x, check.random(Type::f16, {rows, 70})});
    for (const Type type : {Type::e2m1, Type::i4, Type::u4, Type::i8, Type::e4m3, Type::f16, Type::bf16}) {
      Tensors narrow{{"weights", check.random(type, {1, 1, 96, 70}, type == Type::e4m3 ? 0xBF : 0xFF)},
                     {"block", check.list({16})},
                     {"scales", check.random(Type::e4m3, {6, 70}, 0x3F)},
                     {"global_scale", check.random(Type::f32, {1})}};
      if (type == Type::u4 || type == Type::i8) narrow["zero_points"] = check.random(Type::i8, {6, 70}, 0x0F);
      for (const char* rounded : {"float32", "float16", "bfloat16"}) {
        check("linear", {{"kind", "blocks"}, {"dequantized_type", rounded}}, narrow, {x});
      }
      narrow["quantize_a"] = one;
      if (type == Type::e2m1 || type == Type::i4 || type == Type::u4 || type == Type::i8)
        check("linear", {{"kind", "blocks"}}, narrow, {x}, kFast);
    }
    // The largest codes and equal activations, which sums of 16 bits must hold.
    for (const Type type : {Type::u4, Type::e2m1, Type::i8}) {
      const Tensor codes = check.random(type, {1, 1, 96, 70}), flat = check.random(Type::f32, {rows, 1});
      std::fill_n(codes.data, codes.count(), type == Type::e2m1 ? 7 : 127);
      const Tensors largest{{"weights", codes}, {"block", check.list({32})}, {"quantize_a", one}};
      check("linear", {{"kind", "blocks"}}, largest, {flat.broadcast({rows, 96})}, kFast);
    }
    for (const Type type : {Type::u8, Type::i8}) {
      const Tensors integers{{"weights", check.random(Type::i8, {1, 1, 95, 70})},
                             {"offset", offset},
                             {"weight_zero", check.random(Type::i32, {70}, 0x01)}};
      check("linear", {{"kind", "int8"}, {"output_type", "int32"}}, integers, {check.random(type, {rows, 95})});
      // Targets cut columns into panels differently, so each takes other paths through the epilogue.
      const Tensors layer{{"weights", check.random(Type::i8, {1, 1, 5, 70}, 0x01)},
                          {"offset", check.random(Type::i32, {1}, 0)},
                          {"s", check.random(Type::f32, {70})},
                          {"low", check.number(-90)},
                          {"high", check.number(90)},
                          {"one", check.number(1)}};
      const Tensor bytes = check.random(type, {rows, 5}, 0x07), residual = check.random(type, {rows, 70});
      const auto with = [&](const char* epilogue) {
        return Texts{{"kind", "int8"}, {"output_type", name_of(type)}, {"epilogue", epilogue}};
      };
      check("linear", with("mul s; clip low high; quantize one one"), layer, {bytes});
      check("linear", with("mul s; clip low high; round; mul one; add operand; quantize one one"), layer,
            {bytes, residual});
    }
  }
  const Tensor square = check.random(Type::f32, {1, 2, 37, 37});
  check("matmul", {}, {}, {square, square.permuted({0, 1, 3, 2})});
  const Tensors depthwise{{"weights", check.random(Type::f32, {1, 4, 1, 21})}, {"kernel", check.list({2, 2})}};
  check("convolution", {{"kind", "depthwise"}}, depthwise, {check.random(Type::f32, {1, 21, 5, 5})});
}

void check_convolutions(Checks& check) {
  const Tensor zero = check.random(Type::i32, {1}, 0), table = check.random(Type::u8, {256});
  for (const int64_t columns : {5, 21, 70}) {
    const Tensor bytes = check.random(Type::u8, {1, columns, 7, 6}), x = check.random(Type::f32, {1, 19, 7, 9});
    const Tensor small = check.random(Type::i16, {1, 9, 1, columns}), square = check.list({3, 3});
    for (const int most : {128, 255}) {
      for (int64_t i = 0; i < small.count(); ++i)
        small.as<int16_t>()[i] = static_cast<int16_t>(i * 37 % (2 * most) - most);
      check("convolution", {{"kind", "depthwise"}, {"output_type", "int32"}},
            {{"weights", small}, {"kernel", square}, {"offset", zero}}, {bytes});
    }
    for (const Dims& tile : {Dims{4, 2, 1}, Dims{6, 4, 1}, Dims{8, 4, 0}, Dims{8, 5, 0}, Dims{8, 6, 0}}) {
      const Tensor kernel = tile[2] ? square : check.list({1, 9});
      check("winograd", {{"kind", "winograd"}},
            {{"weights", check.random(Type::f32, {1, 9, 19, columns})}, {"tile", check.list(tile)}, {"kernel", kernel}},
            {x});
    }
    check("look_up", {}, {{"table", table}}, {bytes});
    const Tensors average{{"kernel", square},
                          {"average", check.list({1})},
                          {"input_scale", check.number(3)},
                          {"input_zero", check.number(100)},
                          {"output_scale", check.number(2)}};
    check("pool", {{"output_type", "int8"}}, average, {bytes});
  }
}

void check_elementwise(Checks& check) {
  const Tensor x = check.random(Type::f32, {1001}), y = check.random(Type::f32, {1001});
  const float special[] = {0, -0.0F, 0.5F, 2.5F, 1e-40F, 65520, -1e30F, INFINITY, -INFINITY, NAN};
  const Tensor odd = check.random(Type::f32, {10});
  std::copy(std::begin(special), std::end(special), odd.as<float>());
  for (const char* op : {"neg",  "abs",        "sqrt",      "reciprocal", "exp",     "erf",   "tanh",
                         "sin",  "cos",        "quantize",  "dequantize", "sigmoid", "floor", "round",
                         "gelu", "gelu_slope", "gelu_tanh", "log",        "atan",    "expm1", "prelu",
                         "silu", "hard_swish", "max",       "min",        "less",    "clip",  "select"}) {
    const Texts program{{"program", op + std::string(" 0 1 1")}};
    check("map", program, {{"inputs", check.list({2})}}, {x, y});
    check("map", program, {{"inputs", check.list({2})}}, {odd, y.sliced(0, 0, 10)});
  }
  const Tensors single{{"inputs", check.list({1})}};
  for (auto type = Type::f32; widens(type); type = static_cast<Type>(static_cast<int>(type) + 1)) {
    check("map", {}, single, {check.random(type, {1001})});
    if (type == Type::e8m0 || type == Type::i32) continue;
    for (const Tensor& values : {x, odd}) check("map", {{"type", name_of(type)}}, single, {values});
  }
}

void check_rows(Checks& check) {
  const Tensor x = check.random(Type::f32, {2, 5, 9, 38}), row = check.random(Type::f32, {38});
  check("identity", {}, {}, {x.permuted({0, 1, 3, 2})});
  check("softmax", {}, {}, {x});
  check("softmax", {}, {{"log", check.list({1})}}, {x});
  check("normalize", {}, {{"center", check.list({1})}}, {x, row, row});
  for (const int64_t interleaved : {0, 1}) {
    const Tensor one = check.list({1}), flag = check.list({interleaved}), half = row.sliced(0, 0, 19);
    check("rotate", {}, {{"interleaved", flag}, {"by_channel", one}}, {x, row, row});
    check("rotate", {}, {{"interleaved", flag}}, {x, half, half});
  }
  for (const char* kind : {"sum", "max", "min", "absmax"})
    check("reduce", {{"kind", kind}}, {{"axes", check.list({-1})}}, {x});
  const Tensor kernel = check.list({2, 3});
  for (const Type type : {Type::f32, Type::u8, Type::i8})
    check("pool", {}, {{"kernel", kernel}}, {check.random(type, {1, 37, 4, 5})});
  check("pool", {}, {{"kernel", kernel}, {"average", check.list({1})}}, {x});
}

void check_attention(Checks& check) {
  const Tensor first = check.list({20}), end = check.list({290}), one = check.list({1});
  for (const Type type : {Type::f32, Type::f16}) {
    for (const int64_t queries : {1, 3, 4, 37}) {
      const int64_t size = queries > 3 ? 21 : 80;
      const Tensor q = check.random(type, {1, 6, queries, size}), kv = check.random(type, {1, 2, 300, size});
      const Tensor sink = check.random(Type::f32, {1}), mask = check.random(type, {queries, 300});
      for (const int64_t softcap : {0, 5}) {
        check("attention", {{"masks", "add"}}, {{"grouped", one}, {"softcap", check.list({softcap})}},
              {q, kv, kv, first, end, sink, mask});
      }
    }
  }
}

void check_recurrence(Checks& check) {
  for (const int64_t tokens : {1, 3}) {
    const Tensor query = check.random(Type::f32, {1, tokens, 4, 5}), key = check.random(Type::f32, {1, tokens, 2, 5});
    const Tensor value = check.random(Type::f32, {1, tokens, 2, 103}), past = check.random(Type::f32, {1, 2, 5, 103});
    for (const int64_t decays : {1, 5}) {
      const Tensor decay = check.random(Type::f32, {1, tokens, 2, decays});
      check("linear_attention", {}, {}, {query, key, value, past, decay, check.random(Type::f32, {1, tokens, 2})});
    }
  }
  check("causal_convolution", {}, {{"silu", check.list({1})}},
        {check.random(Type::f32, {2, 5, 37}), check.random(Type::f32, {4, 37}), check.random(Type::f32, {37})});
}

void check_cells(Checks& check) {
  constexpr int64_t kSize = 37;
  const Texts lstm{{"cell", "lstm"}, {"activations", "Sigmoid Tanh Softsign"}};
  const auto with = [](auto settings, const decltype(settings)& more) {
    settings.insert(more.begin(), more.end());
    return settings;
  };
  const Tensors common{{"parameters", check.random(Type::f32, {6})}};
  const Tensor scales = check.random(Type::f32, {4 * kSize});
  for (const int64_t batch : {1, 3}) {
    const Tensor x = check.random(Type::f32, {4, batch, kSize});
    check("recurrent", with(lstm, {{"kind", "float32"}}),
          with(common, {{"weights", check.random(Type::f32, {1, 1, kSize, 4 * kSize})}}), {x});
    check("recurrent", with(lstm, {{"kind", "int8"}, {"epilogue", "mul scale"}}),
          with(common, {{"weights", check.random(Type::i8, {1, 1, kSize, 4 * kSize})},
                        {"offset", check.random(Type::i32, {}, 0)},
                        {"input_scale", scales},
                        {"state_scale", scales}}),
          {x});
    check("recurrent", {{"cell", "gru"}, {"activations", "Sigmoid Tanh Tanh"}, {"kind", "float32"}},
          with(common, {{"weights", check.random(Type::f32, {1, 1, kSize, 3 * kSize})},
                        {"reset_bias", check.random(Type::f32, {kSize})}}),
          {x});
  }
}

void check_resize(Checks& check) {
  const Tensor no_scales = check.random(Type::f32, {0});
  for (const Type type : {Type::f32, Type::f16, Type::u8, Type::i8}) {
    for (const char* mode : {"linear", "cubic"}) {
      for (const int64_t channels : {1, 21})
        check("resize", {{"mode", mode}}, {},
              {check.random(type, {5, 9, channels}), no_scales, check.list({7, 20, channels})});
    }
  }
}

void check_codebook(Checks& check) {
  const Tensors settings{{"weights", check.random(Type::u4, {1, 1, 64, 70}, 15)},
                         {"block", check.list({32})},
                         {"scales", check.random(Type::f32, {2, 70})},
                         {"codebook", check.random(Type::f32, {16})}};
  for (const int64_t rows : {1, 7})
    check("linear", {{"kind", "blocks"}}, settings, {check.random(Type::f32, {rows, 64})});
}

void check_gradients(Checks& check) {
  const Tensor x = check.random(Type::f32, {2, 37, 6, 7}), dy = check.random(Type::f32, {2, 37, 5, 5});
  const Tensor kernel = check.list({2, 3});
  for (const int64_t groups : {1, 37})
    check("filter_gradient", {}, {{"kernel", kernel}, {"groups", check.list({groups})}}, {x, dy});
  // Enough pixels to be summed in parts, and patches whose padded length depends on the target.
  check("filter_gradient", {}, {{"kernel", check.list({3, 3})}},
        {check.random(Type::f32, {1, 56, 70, 70}), check.random(Type::f32, {1, 3, 68, 68})});
  check("pool_max_gradient", {}, {{"kernel", kernel}}, {x, dy});
  check("moments", {}, {}, {x.permuted({0, 2, 3, 1}), check.random(Type::f32, {2, 6, 7, 37})});
}

void check_packing(Checks& check) {
  const Tensor bytes = check.random(Type::u8, {1, 37, 40});
  for (const Type type : {Type::f32, Type::f16, Type::bf16, Type::i8})
    check("pack_signs", {}, {}, {check.random(type, {25, 8})});
  check("unpack_signs", {}, {}, {check.random(Type::u8, {3, 7}), check.random(Type::f32, {3})});
  check("pack_range", {}, {}, {check.random(Type::f32, {1001})});
  for (const int64_t flag : {0, 1}) {
    for (const char* kind : {"pack_codes", "unpack_codes"})
      check(kind, {}, {{"bits", check.list({2 << flag})}}, {bytes});
    check("pack_pairs", {}, {{"transposed", check.list({flag})}}, {check.random(Type::i32, {1, 38, 40})});
    check("unpack_pairs", {}, {{"transposed", check.list({flag})}, {"signed", check.list({flag})}}, {bytes});
  }
}

}  // namespace
}  // namespace sonnx

int main() {
  sonnx::Checks check;
  sonnx::check_gemm(check);
  sonnx::check_convolutions(check);
  sonnx::check_elementwise(check);
  sonnx::check_rows(check);
  sonnx::check_attention(check);
  sonnx::check_recurrence(check);
  sonnx::check_cells(check);
  sonnx::check_resize(check);
  sonnx::check_codebook(check);
  sonnx::check_gradients(check);
  sonnx::check_packing(check);
  check.concurrently(3, 1);
  check.concurrently(16, 24);
  for (const sonnx::Kernels& target : sonnx::available_targets()) std::printf("%s ", target.name);
  std::printf("\n%d passed, %d failed\n", check.passed, check.failed);
  return check.failed == 0 && check.passed > 0 ? 0 : 1;
}
