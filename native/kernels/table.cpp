#include "kernels/kernels.hpp"
#include "simd/vector.hpp"

#define SONNX_QUOTE(name) #name
#define SONNX_NAME(name) SONNX_QUOTE(name)

namespace sonnx::SONNX_TARGET {

Kernels table() {
  Kernels kernels{};
  kernels.name = SONNX_NAME(SONNX_TARGET);
  kernels.lanes = kLanes;
  kernels.panel = kPanel;
  kernels.dot_offset = kDotOffset;
  add_dense_gemm(kernels);
  add_epilogue(kernels);
  add_weight_only_gemm(kernels);
  add_w4a8_gemm(kernels);
  add_elementwise(kernels);
  add_rows(kernels);
  add_columns(kernels);
  add_windows(kernels);
  add_transposes(kernels);
  add_bits(kernels);
  return kernels;
}

}  // namespace sonnx::SONNX_TARGET
