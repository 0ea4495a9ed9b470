// bfloat16 times bfloat16, summed in float32. A word is two elements of K. The instruction treats subnormal numbers as
// zero, and other CPUs lack it, so only precision="fast" comes here.
#include "gemm/microkernels/register_tile.hpp"
#include "kernels/kernels.hpp"

namespace sonnx::SONNX_TARGET {

// Every CPU that has AVX512-BF16 has VNNI too, and it is one instruction, so it needs no target of its own.
#if defined(__AVX512VNNI__) && SONNX_LANES == 16

namespace {

struct Pairs {
  using Scalar = int32_t;  // the bits as they are
  using Vector = I32;
  static constexpr int kRows = kFloatRows, kParts = 1;
  static SONNX_INLINE I32 start(const Tile&, int) { return I32{}; }
  template <int> static SONNX_INLINE I32 part(I32 b) { return b; }
  static SONNX_INLINE I32 step(I32 acc, const I32* a, const I32* b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(acc) : "v"(*a), "v"(*b));
    return acc;
  }
};

void pack_b(const UnpackedB& given, char* to, int64_t width, ColumnSums) {
  const UnpackedB b = given;
  for (int64_t k = 0; k < b.k_size; ++k) {
    for (int64_t c = 0; c < b.columns; ++c)
      std::memcpy(to + 4 * (k / 2 * width + c) + k % 2 * 2, b.data + 2 * (k * b.k_stride + c * b.column_stride), 2);
  }
}

}  // namespace

void add_gemm_bf16(Kernels& kernels) {
  if (__builtin_cpu_supports("avx512bf16"))
    kernels.gemm_bf16 = {kFloatRows, kPanel, 2, Type::bf16, run_register_tiles<Pairs>, pack_b};
}

#else

void add_gemm_bf16(Kernels&) {}

#endif

}  // namespace sonnx::SONNX_TARGET
