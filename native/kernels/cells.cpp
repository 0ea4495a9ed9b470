// One time step of RNN, GRU and LSTM.
#include "kernels/cells.hpp"

#include "kernels/kernels.hpp"
#include "simd/convert.hpp"
#include "simd/math.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

F32 rare_activation(const CellActivation& f, F32 x) {
  using Kind = CellActivation::Kind;
  switch (f.kind) {
    case Kind::relu: return at_least(x, F32{});
    case Kind::hard_sigmoid: return clamp(x * f.alpha + f.beta, F32{}, splat(1.0F));
    case Kind::affine: return x * f.alpha + f.beta;
    case Kind::leaky_relu: return x < 0 ? x * f.alpha : x;
    case Kind::thresholded_relu: return x > f.alpha ? x : F32{};
    case Kind::scaled_tanh: return tanh(x * f.beta) * f.alpha;
    default: return x / (1 + abs(x));
  }
}

SONNX_INLINE F32 activated(const CellActivation& f, F32 x) {
  if (f.kind == CellActivation::Kind::sigmoid) return sigmoid(x);
  return f.kind == CellActivation::Kind::tanh ? tanh(x) : rare_activation(f, x);
}

// A vector of a row's hidden units.
struct Units {
  const Cell& cell;
  const CellRow& row;
  int64_t first;

  SONNX_INLINE F32 read(const float* from, int gate = 0) const {
    return load_some(from + gate * cell.size + first, cell.size - first);
  }
  SONNX_INLINE void write(float* to, F32 x, int gate = 0) const {
    store_some(to + gate * cell.size + first, x, cell.size - first);
  }
  SONNX_INLINE F32 sum(int gate) const { return read(row.projected, gate) + read(row.sums, gate); }
  SONNX_INLINE F32 sum(int gate, F32 c) const {
    return cell.peepholes ? sum(gate) + read(cell.peepholes, gate) * c : sum(gate);
  }
  SONNX_INLINE F32 gate(const CellActivation& f, F32 x) const {
    return activated(f, clamp(x, splat(-cell.clip), splat(cell.clip)));
  }
};

template <class Body> SONNX_INLINE void each_vector(const Cell& cell, const CellRow& row, Body body) {
  for (int64_t first = 0; first < cell.size; first += kLanes) body(Units{cell, row, first});
}

// Two passes, so that the processor overlaps the long chains of neighbouring vectors.
void lstm(const Cell& cell, const CellRow& row) {
  each_vector(cell, row, [&](const Units& u) {
    const F32 c = u.read(row.c), input = u.gate(cell.f, u.sum(0, c));
    const F32 forget = cell.input_forget ? 1 - input : u.gate(cell.f, u.sum(2, c));
    u.write(row.c, forget * c + input * u.gate(cell.g, u.sum(3)));
  });
  each_vector(cell, row, [&](const Units& u) {
    const F32 c = u.read(row.c);
    u.write(row.h, u.gate(cell.f, u.sum(1, c)) * activated(cell.h, c));
  });
}

void update_cell(CellStage stage, const Cell& cell, const CellRow& row) {
  switch (stage) {
    case CellStage::lstm: return lstm(cell, row);
    case CellStage::rnn:
      return each_vector(cell, row, [&](const Units& u) { u.write(row.h, u.gate(cell.f, u.sum(0))); });
    case CellStage::gru_gates:
      return each_vector(cell, row, [&](const Units& u) {
        const F32 reset = u.gate(cell.f, u.sum(1));
        u.write(row.sums, u.gate(cell.f, u.sum(0)));
        if (cell.reset_bias) return u.write(row.sums, reset * (u.read(row.sums, 2) + u.read(cell.reset_bias)), 2);
        u.write(row.c, reset * u.read(row.h));
      });
    case CellStage::gru_state:
      return each_vector(cell, row, [&](const Units& u) {
        const F32 update = u.read(row.sums);
        u.write(row.h, (1 - update) * u.gate(cell.g, u.sum(2)) + update * u.read(row.h));
      });
  }
}

// Eight chains hide the latency of the multiply-add, which one row of one panel cannot.
void multiply_row(const float* a, int64_t k_size, const float* weights, int64_t panels, float* to) {
  constexpr int kMostPanels = 8 / kVectors;
  for (int64_t p = 0; p < panels; p += kMostPanels) {
    with_constant<kMostPanels>(static_cast<int>(least<int64_t>(panels - p, kMostPanels)), [&](auto together) {
      constexpr int kChains = decltype(together)::value * kVectors;
      F32 acc[kChains] = {};
      const float* b = weights + p * k_size * kPanel;
      for (int64_t k = 0; k < k_size; ++k, b += kPanel) {
        unroll<kChains>(SONNX_EACH(i) {
          acc[i] = fma(splat(a[k]), load(b + i / kVectors * k_size * kPanel + i % kVectors * kLanes), acc[i]);
        });
      }
      unroll<kChains>(SONNX_EACH(i) { store(to + p * kPanel + i * kLanes, acc[i]); });
    });
  }
}

void quantize_bytes(const float* from, int64_t count, float scale, float zero, uint8_t* to) {
  for (int64_t i = 0; i < count; i += kLanes)
    store_some_as<Type::u8>(to + i, round_even(load_some(from + i, count - i) / scale) + zero, count - i);
}

void dequantize_sums(const IntegerSums& given) {
  const IntegerSums s = given;
  auto* sums = static_cast<float*>(s.sums);
  for (int64_t c = 0; c < s.columns; c += kLanes) {
    U32 sum =
        load<U32>(sums + c) - load<U32>(s.excess + c) - load<U32>(s.column_total + c) * static_cast<uint32_t>(s.zero);
    if (s.weight_zero) sum -= load<U32>(s.weight_zero + c) * static_cast<uint32_t>(s.row_total);
    store(sums + c, to_float(as<I32>(sum)) * (load(s.weight_scale + c) * s.scale));
  }
}

}  // namespace

void add_cells(Kernels& kernels) {
  kernels.update_cell = update_cell;
  kernels.multiply_row = multiply_row;
  kernels.quantize_bytes = quantize_bytes;
  kernels.dequantize_sums = dequantize_sums;
}

}  // namespace sonnx::SONNX_TARGET
