#include "kernels/kernels.hpp"
#include "simd/vector.hpp"

#define SONNX_QUOTE(name) #name
#define SONNX_NAME(name) SONNX_QUOTE(name)

#ifdef SONNX_BASE
namespace sonnx::SONNX_BASE {
Kernels table();
}
#endif

namespace sonnx::SONNX_TARGET {

Kernels table() {
#ifdef SONNX_BASE
  // This target adds only a dot product of bytes to another.
  Kernels kernels = SONNX_BASE::table();
#else
  Kernels kernels{};
  kernels.lanes = kLanes;
  kernels.panel = kPanel;
  add_gemm_f32(kernels);
  add_depthwise(kernels);
  add_winograd(kernels);
  add_weight_only(kernels);
  add_epilogue(kernels);
  add_elementwise(kernels);
  add_rows(kernels);
  add_attention(kernels);
  add_recurrence(kernels);
  add_cells(kernels);
  add_interpolation(kernels);
  add_kv_products(kernels);
  add_columns(kernels);
  add_pools(kernels);
  add_transposes(kernels);
  add_bits(kernels);
#endif
  kernels.name = SONNX_NAME(SONNX_TARGET);
  add_gemm_u8s8(kernels);
  add_depthwise_u8s8(kernels);
  add_gemm_a8(kernels);
  add_gemm_bf16(kernels);
  return kernels;
}

}  // namespace sonnx::SONNX_TARGET
