// Loops that do nothing but keep one unit of a core busy. benchmarks/limits.py builds them for the present CPU.
#include <cstdint>

namespace {

#if defined(__AVX512BW__)
constexpr int kBytes = 64, kChains = 24;
#elif defined(__x86_64__)
constexpr int kBytes = 32, kChains = 12;
#else
constexpr int kBytes = 16, kChains = 24;
#endif
using Vector = float __attribute__((vector_size(kBytes)));

#if defined(__x86_64__)
#define FMA "vfmadd231ps %2, %2, %0"
#define REGISTER "v"
#if defined(__AVX512VNNI__)
#define DOT "vpdpbusd %2, %2, %0"
#elif defined(__AVXVNNI__)
#define DOT "%{vex%} vpdpbusd %2, %2, %0"
#else  // these sums may saturate, so exact ones cost more
#define DOT "vpmaddubsw %2, %2, %1; vpmaddwd %2, %1, %1; vpaddd %1, %0, %0"
#endif
#else
#define FMA "fmla %0.4s, %2.4s, %2.4s"
#define DOT "sdot %0.4s, %2.16b, %2.16b"
#define REGISTER "w"
#endif

template <bool Integers> int64_t multiply(int64_t rounds) {
  Vector sums[kChains] = {}, operand = Vector{} + 1.2345F, spare;
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (Vector& sum : sums) {
      if constexpr (Integers) {
        asm volatile(DOT : "+" REGISTER(sum), "=&" REGISTER(spare) : REGISTER(operand));
      } else {
        asm volatile(FMA : "+" REGISTER(sum), "=&" REGISTER(spare) : REGISTER(operand));
      }
    }
  }
  return rounds * kChains * (Integers ? kBytes : kBytes / 4);
}

}  // namespace

// Each returns how many multiply-adds it did, or bytes it read.
extern "C" int64_t float32(int64_t rounds) { return multiply<false>(rounds); }
extern "C" int64_t int8(int64_t rounds) { return multiply<true>(rounds); }

// One word of each cache line, in so many streams at once, with prefetches so far ahead or with none.
extern "C" int64_t memory(const volatile char* data, int64_t bytes, int64_t streams, int64_t distance) {
  const int64_t length = bytes / streams;
  for (int64_t at = 0; at < length; at += 64) {
    for (int64_t s = 0; s < streams; ++s) {
      if (distance) __builtin_prefetch(const_cast<const char*>(data) + s * length + at + distance);
      static_cast<void>(data[s * length + at] + 0);
    }
  }
  return bytes;
}
