// Integer products on x86 without VNNI. There is no dot4, because vpmaddubsw would saturate at 2 * 255 * 127.
#pragma once

#define SONNX_PAIRS

namespace sonnx::SONNX_TARGET {

// These are spelled out, or GCC computes all products first and spills them.
SONNX_INLINE I32 dot2(I32 sum, I32 a, I32 b) {
  asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(dot2(a, b)));
  return sum;
}
SONNX_INLINE I32 dot2_bytes(I32 sums, I32 a, I32 b) {
  I32 products;
  asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
  return sums;
}

}  // namespace sonnx::SONNX_TARGET
