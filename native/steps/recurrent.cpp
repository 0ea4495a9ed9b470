// RNN, GRU, LSTM and DynamicQuantizeLSTM. One GEMM projects the inputs of all times and both directions. The loop over
// time then calls the microkernels itself, since a step may take less time than setting up a GEMM does.
#include <cmath>
#include <cstring>
#include <sstream>

#include "gemm/gemm.hpp"
#include "kernels/cells.hpp"
#include "steps/byte_range.hpp"

namespace sonnx {
namespace {

// In multiply-adds of one time step, below which sharing it costs more than it saves.
constexpr int64_t kWorthAThread = 1 << 16;
// A thread that takes some of a batch's sequences reads all the weights, so it should have a tile's worth.
constexpr int64_t kFewestSequences = 4;
constexpr int64_t kColumnsTogether = 128;

std::vector<CellActivation> activations_of(const Settings& settings) {
  // In the order of `CellActivation::Kind`.
  const std::vector<std::string> names{"Sigmoid",         "Tanh",       "Relu",    "HardSigmoid", "Affine", "LeakyRelu",
                                       "ThresholdedRelu", "ScaledTanh", "Softsign"};
  const Tensor parameters = settings.context.dense_floats(settings.tensor("parameters"));
  std::vector<CellActivation> found;
  std::istringstream words(settings.text("activations"));
  for (std::string word; words >> word;) {
    const auto name = std::find(names.begin(), names.end(), word);
    const auto at = static_cast<int64_t>(2 * found.size());
    require(name != names.end(), "activations other than Elu and Softplus");
    require(at + 2 <= parameters.count(), "an alpha and a beta for each activation");
    const float* pair = parameters.as<float>() + at;
    found.push_back({static_cast<CellActivation::Kind>(name - names.begin()), pair[0], pair[1]});
  }
  return found;
}

const float* floats_by_column(const Settings& settings, const std::string& name, int64_t columns) {
  return reinterpret_cast<const float*>(by_column(settings, name, Type::f32, columns));
}

// Settings:
//   cell                       rnn, gru or lstm
//   direction, batch_first, clip, input_forget
//   activations, parameters    three names for each direction, and an alpha and a beta for each name
//   input_weights              [inputs, directions * gates * size], with an epilogue that adds the biases
//   state_weights              a group [size, gates * size] for each direction
//   peepholes                  optionally, for an LSTM
//   reset_bias                 for a GRU that is linear before its reset gate. Any other has only two gates in
//   candidate_weights          `state_weights`, and the third here
//   input_scale, state_scale   by column, for int8 weights. The epilogue then starts with "mul scale"
struct Layer {
  explicit Layer(const Settings& settings)
      : input(settings.object<Weights>("input_weights")),
        state(settings.object<Weights>("state_weights")),
        candidate(settings.has("candidate_weights") ? settings.object<Weights>("candidate_weights") : nullptr),
        epilogue(make_epilogue(settings, *input)),
        directions(state->groups),
        size(state->length),
        reverse(settings.text("direction") == "reverse"),
        batch_first(settings.flag("batch_first")),
        is_int8(state->kind == Weights::Kind::int8) {
    constexpr int kGates[] = {1, 3, 4};
    gates = kGates[named(settings.text("cell"), {"rnn", "gru", "lstm"})];
    input_scale = floats_by_column(settings, "input_scale", input->columns);
    state_scale = floats_by_column(settings, "state_scale", state->all_columns());
    const float* peepholes = floats_by_column(settings, "peepholes", directions * 3 * size);
    const float* reset_bias = floats_by_column(settings, "reset_bias", directions * size);
    const std::vector<CellActivation> f = activations_of(settings);
    require(directions == 1 + (settings.text("direction") == "bidirectional"), "weights for each direction");
    require(static_cast<int64_t>(f.size()) == 3 * directions, "three activations for each direction");
    require(gates == 3 ? !candidate != !reset_bias : !candidate, "one form of the reset gate, for a GRU only");
    check(settings.context, *input, 1, input->length, directions * gates * size);
    check(settings.context, *state, directions, size, (candidate ? 2 : gates) * size);
    if (candidate) check(settings.context, *candidate, directions, size, size);
    require(!is_int8 || (gates == 4 && input_scale && state_scale), "int8 weights in an LSTM only, and with scales");
    require(epilogue.output_type == Type::f32, "projections of float32");
    for (int i = 0; i < epilogue.op_count; ++i) {
      const EpilogueOp::Source source = epilogue.ops[i].source;
      require(source == EpilogueOp::Source::column || (is_int8 && source == EpilogueOp::Source::scale),
              "an epilogue of scales and biases");
    }
    for (int64_t d = 0; d < directions; ++d) {
      cells[d] = {size,
                  f[3 * d],
                  f[3 * d + 1],
                  f[3 * d + 2],
                  settings.number("clip", INFINITY),
                  settings.flag("input_forget"),
                  peepholes ? peepholes + d * 3 * size : nullptr,
                  reset_bias ? reset_bias + d * size : nullptr};
    }
  }

  void check(const Context& context, const Weights& w, int64_t groups, int64_t length, int64_t columns) const {
    check_weights(context, w, false);
    require(w.kind == (is_int8 ? Weights::Kind::int8 : Weights::Kind::float32), "weights of float32, or all of int8");
    require(w.groups == groups && w.segments == 1 && w.length == length && w.columns == columns,
            "weights that fit the cell");
  }

  std::shared_ptr<const Weights> input, state, candidate;
  Epilogue epilogue;
  int64_t directions, size, gates;
  bool reverse, batch_first, is_int8;
  const float *input_scale, *state_scale;
  Cell cells[2] = {};
};

// Rows of bytes in the type that `gemm_u8s8` reads, each padded with zeros to whole words.
class QuantizedRows {
 public:
  QuantizedRows() = default;
  QuantizedRows(Context& context, int64_t rows, int64_t length)
      : kernels_(&context.kernels), length_(length), padded_(round_up(length, kernels_->gemm_u8s8.kr)) {
    bytes_ = context.allocate(Type::u8, {rows, padded_});
    std::memset(bytes_.data, 0, bytes_.count());
    wide_ = kernels_->gemm_u8s8.convert_a ? context.allocate(kernels_->gemm_u8s8.a_type, bytes_.shape) : bytes_;
  }

  void write(int64_t row, const float* from, ByteRange range) const {
    uint8_t* bytes = bytes_.as<uint8_t>() + row * padded_;
    kernels_->quantize_bytes(from, length_, range.scale, range.zero, bytes);
    if (wide_.data != bytes_.data) kernels_->gemm_u8s8.convert_a(bytes, padded_, at(row));
  }
  char* at(int64_t row) const { return wide_.at(row * padded_); }
  Rows rows() const { return {wide_.data, wide_.type, {wide_.shape[0]}, {padded_ * size_of(wide_.type)}, {0}, 0}; }

 private:
  const Kernels* kernels_ = nullptr;
  int64_t length_ = 0, padded_ = 0;
  Tensor bytes_, wide_;
};

// One call. Inputs: x, and optionally the lengths and the initial h and c. States are [direction, sequence, unit].
class Run {
 public:
  Run(const Layer& layer, Context& context, const Values& v) : layer_(layer), context_(context), size_(layer.size) {
    require(is_float(v[0].type) && v[0].rank() == 3 && v[0].shape[2] == layer.input->length,
            "floats of three axes that fit the weights");
    require(!layer.is_int8 || v[0].type == Type::f32, "float32 beside int8 weights");
    const Tensor x = time_first(v[0]);
    times_ = x.shape[0];
    batch_ = x.shape[1];
    read_lengths(v);
    const Dims states{layer.directions, batch_, size_};
    h_ = initial_state(v, 2, states);
    c_ = initial_state(v, 3, states);
    last_h_ = zeros(states);
    // The directions of one time lie side by side, as the next layer reads them.
    y_ = context.allocate(Type::f32, {times_, layer.directions, batch_, size_},
                          layer.batch_first ? Dims{2, 0, 1, 3} : Dims{0, 2, 1, 3});
    if (std::count(lengths_.begin(), lengths_.end(), times_) < batch_) std::memset(y_.data, 0, 4 * y_.count());
    if (longest_ == 0) return;
    project(context.dense_floats(x.sliced(0, 0, longest_)));
    sums_stride_ = round_up(layer.gates * size_, context.kernels.panel) + context.kernels.panel;
    sums_ = context.allocate(Type::f32, {layer.directions, batch_, sums_stride_});
    point_at_rows();
  }

  // Directions and sequences never meet, so threads take those if there are enough. If not, they share each product.
  void run() {
    if (longest_ == 0) return;
    const int64_t threads = context_.pool.size(), directions = layer_.directions;
    const int64_t work = (batch_ + 3) * size_ * size_ * layer_.gates / (layer_.is_int8 ? 16 : 4);
    // The range of a quantized h is that of the whole batch.
    const int64_t most_slices = layer_.is_int8 ? 1 : std::max<int64_t>(batch_ / kFewestSequences, 1);
    const int64_t slices = std::min(divide_up(threads, directions), most_slices);
    const int64_t sharers = std::min(threads, work / kWorthAThread);
    if (sharers > directions * slices) {
      for (int64_t d = 0; d < directions; ++d) run_part({d, 0, batch_, sharers});
    } else {
      context_.each(directions * slices, std::min(work, kWorthAThread) * longest_ / 8, [&](int64_t i, int) {
        run_part({i / slices, batch_ * (i % slices) / slices, batch_ * (i % slices + 1) / slices, 1});
      });
    }
    require(in_range_, "states that are finite and not tiny");
  }

  void finish(Values& v) const {
    const Type type = v[0].type;
    for (int64_t row = 0; row < layer_.directions * batch_; ++row) {
      if (lengths_[row % batch_] == 0) std::fill_n(c_.as<float>() + row * size_, size_, 0);
    }
    const Tensor y = context_.narrowed(y_, type);
    v.set(layer_.batch_first ? y.permuted({2, 0, 1, 3}) : y);
    v.set(time_first(context_.narrowed(last_h_, type)), 1);
    if (layer_.gates == 4) v.set(time_first(context_.narrowed(c_, type)), 2);
  }

 private:
  // Some sequences of one direction, and the number of threads that work on them.
  struct Part {
    int64_t direction, first, end, sharers;
  };

  Tensor time_first(const Tensor& x) const { return layer_.batch_first ? x.permuted({1, 0, 2}) : x; }

  Tensor zeros(const Dims& shape) const {
    Tensor x = context_.allocate(Type::f32, shape);
    std::memset(x.data, 0, 4 * x.count());
    return x;
  }

  Tensor initial_state(const Values& v, int i, const Dims& shape) const {
    if (!v.has(i)) return zeros(shape);
    require(v[i].type == v[0].type && v[i].rank() == 3 && time_first(v[i]).shape == shape,
            "a state for each direction and sequence");
    return context_.copied(context_.floats(time_first(v[i])));
  }

  void read_lengths(const Values& v) {
    require(!v.has(1) || v[1].shape == Dims{batch_}, "a length for each sequence");
    lengths_.assign(batch_, times_);
    for (int64_t b = 0; b < batch_; ++b) {
      if (v.has(1)) lengths_[b] = v[1].integer(b * v[1].strides[0]);
      require(lengths_[b] >= 0 && lengths_[b] <= times_, "lengths within the input");
      longest_ = std::max(longest_, lengths_[b]);
    }
  }

  void project(const Tensor& x) {
    const Weights& w = *layer_.input;
    const int64_t rows = longest_ * batch_;
    projected_ = context_.allocate(Type::f32, {rows, w.columns});
    Epilogue epilogue = layer_.epilogue;
    epilogue.output = projected_.data;
    if (!layer_.is_int8)
      return run_gemm(context_, w, {x.data, x.type, {rows}, {4 * w.length}, {0}, 0}, false, epilogue);
    const ByteRange range = byte_range_of(min_max_of(context_, x));
    require(range.is_usable(), "an input that is finite and not tiny");
    const QuantizedRows codes(context_, rows, w.length);
    context_.each(rows, w.length, [&](int64_t r, int) { codes.write(r, x.as<float>() + r * w.length, range); });
    std::vector<float> scales(w.columns + context_.kernels.panel);
    for (int64_t c = 0; c < w.columns; ++c) scales[c] = range.scale * layer_.input_scale[c];
    repeat_into_padding(scales.data(), 4, w.columns, context_.kernels.panel);
    bind_scale(epilogue, scales.data());
    epilogue.input_zero = range.zero;
    run_gemm(context_, w, codes.rows(), false, epilogue);
  }

  void point_at_rows() {
    const int64_t rows = layer_.directions * batch_;
    if (layer_.is_int8) codes_ = QuantizedRows(context_, rows, size_);
    for (int64_t r = 0; r < rows; ++r) {
      h_rows_.push_back(layer_.is_int8 ? codes_.at(r) : h_.at(r * size_));
      if (layer_.candidate) c_rows_.push_back(c_.at(r * size_));
    }
    const GemmKernel& kernel = context_.kernels.gemm_u8s8;
    if (!layer_.is_int8 || !kernel.prepare_a) return;
    const KSegment segment{0, layer_.state->words};
    Tile whole{};
    whole.segments = &segment;
    whole.segment_count = 1;
    prepared_stride_ = kernel.prepared_bytes(whole);
    prepared_ = context_.allocate(Type::u8, {rows, prepared_stride_});
  }

  // Calls `body(first, end)` for the part's threads' shares of [0, count).
  template <class Body> void share(int64_t sharers, int64_t count, const Body& body) const {
    const int64_t tasks = std::min(sharers, count);
    if (tasks == 1) return body(0, count);
    context_.pool.run(tasks, [&](int64_t i, int) { body(count * i / tasks, count * (i + 1) / tasks); });
  }

  // Odd steps read the panels backwards. What the last step read last is then still in the cache, even where the
  // weights are larger than it.
  void multiply(const Part& part, const Weights& w, const char* const* rows, int64_t first_column, int64_t step) const {
    const Kernels& kernels = context_.kernels;
    const int64_t first_row = part.direction * batch_ + part.first, together = divide_up(kColumnsTogether, w.width);
    const KSegment segment{0, w.words};
    float* sums = sums_.as<float>() + first_row * sums_stride_ + first_column;
    Tile whole{};
    whole.rows = rows + first_row;
    whole.row_count = static_cast<int>(part.end - part.first);
    whole.segments = &segment;
    whole.segment_count = 1;
    whole.weight_stride = 4 * w.width;
    whole.acc_stride = sums_stride_;
    whole.prepared = prepared_.data + first_row * prepared_stride_;
    whole.prepared_stride = prepared_stride_;
    if (prepared_.data) kernels.gemm_u8s8.prepare_a(whole, prepared_.data + first_row * prepared_stride_);
    const bool is_one_row = whole.row_count == 1 && !layer_.is_int8 && w.width == kernels.panel;
    share(part.sharers, divide_up(w.panels, together), [&](int64_t first, int64_t end) {
      Tile tile = whole;
      for (int64_t i = first; i < end; ++i) {
        const int64_t begin = (step % 2 ? first + end - 1 - i : i) * together,
                      count = std::min(together, w.panels - begin);
        if (is_one_row) {
          kernels.multiply_row(reinterpret_cast<const float*>(*tile.rows), w.length,
                               reinterpret_cast<const float*>(w.panel(part.direction * w.panels + begin)), count,
                               sums + begin * w.width);
          continue;
        }
        for (int64_t p = begin; p < begin + count; ++p) {
          tile.weights = w.panel(part.direction * w.panels + p);
          tile.columns = static_cast<int>(std::min(w.width, w.columns - p * w.width));
          tile.acc = sums + p * w.width;
          (layer_.is_int8 ? kernels.gemm_u8s8 : kernels.gemm_f32)(tile);
        }
      }
    });
  }

  ByteRange quantize_states(int64_t direction) {
    const float* h = h_.as<float>() + direction * batch_ * size_;
    MinMax extremes;
    context_.kernels.min_max(h, batch_ * size_, &extremes.least, &extremes.greatest);
    const ByteRange range = byte_range_of(extremes);
    if (!range.is_usable()) in_range_ = false;
    for (int64_t b = 0; b < batch_; ++b) codes_.write(direction * batch_ + b, h + b * size_, range);
    return range;
  }

  void dequantize(int64_t row, ByteRange range, float* sums) const {
    const Weights& w = *layer_.state;
    const int64_t first = row / batch_ * w.columns;
    const uint32_t total =
        w.weight_zero ? context_.kernels.gemm_u8s8.sum_a(h_rows_[row], size_) - range.zero * size_ : 0;
    context_.kernels.dequantize_sums({sums, w.columns, w.column_excess + first, w.column_total + first,
                                      w.weight_zero ? w.weight_zero + first : nullptr, layer_.state_scale + first,
                                      range.zero, static_cast<int32_t>(total), range.scale});
  }

  // A sequence that runs backwards starts at its own end.
  void update(const Part& part, int64_t step, CellStage stage, ByteRange range = {}) const {
    const int64_t d = part.direction, width = layer_.gates * size_;
    share(part.sharers, part.end - part.first, [&](int64_t first, int64_t end) {
      for (int64_t b = part.first + first; b < part.first + end; ++b) {
        const int64_t row = d * batch_ + b, time = d == 1 || layer_.reverse ? lengths_[b] - 1 - step : step;
        float* h = h_.as<float>() + row * size_;
        if (step == lengths_[b]) std::fill_n(h, size_, 0);  // it leaves the range of the quantized states
        if (step >= lengths_[b]) continue;
        const CellRow cell{projected_.as<float>() + ((time * batch_ + b) * layer_.directions + d) * width,
                           sums_.as<float>() + row * sums_stride_, h, c_.as<float>() + row * size_};
        if (layer_.is_int8) dequantize(row, range, cell.sums);
        context_.kernels.update_cell(stage, layer_.cells[d], cell);
        if (stage == CellStage::gru_gates) continue;
        std::copy_n(h, size_, y_.as<float>() + time * y_.strides[0] + d * y_.strides[1] + b * y_.strides[2]);
        if (step + 1 == lengths_[b]) std::copy_n(h, size_, last_h_.as<float>() + row * size_);
      }
    });
  }

  void run_part(const Part& part) {
    for (int64_t step = 0; step < longest_; ++step) {
      const ByteRange range = layer_.is_int8 ? quantize_states(part.direction) : ByteRange{};
      multiply(part, *layer_.state, h_rows_.data(), 0, step);
      if (layer_.gates != 3) {
        update(part, step, layer_.gates == 4 ? CellStage::lstm : CellStage::rnn, range);
        continue;
      }
      update(part, step, CellStage::gru_gates);
      if (layer_.candidate) multiply(part, *layer_.candidate, c_rows_.data(), 2 * size_, step);
      update(part, step, CellStage::gru_state);
    }
  }

  const Layer& layer_;
  Context& context_;
  int64_t size_, times_ = 0, batch_ = 0, longest_ = 0, sums_stride_ = 0, prepared_stride_ = 0;
  std::vector<int64_t> lengths_;
  Tensor h_, c_, last_h_, y_, projected_, sums_, prepared_;
  QuantizedRows codes_;
  std::vector<const char*> h_rows_, c_rows_;
  std::atomic<bool> in_range_ = true;
};

Step recurrent(const Settings& settings) {
  return [layer = Layer(settings)](Context& context, Values& v) {
    Run run(layer, context, v);
    run.run();
    run.finish(v);
  };
}

const StepKind kind{"recurrent", recurrent};

}  // namespace
}  // namespace sonnx
