// The portable arithmetic on a CPU. Each function has the bits of its twin in
// samebits/core/numerics/reference.py, given -ffp-contract=off and no fast-math.
#pragma once

#include "samebits/cpu/elements.h"

namespace samebits::cpu {
namespace {

constexpr double kLn2 = 0.6931471805599453;
constexpr double kLog2e = 1.4426950408889634;
constexpr float kInfinity = __builtin_inff(), kNaN = __builtin_nanf("");

using Words = uint32_t __attribute__((vector_size(4 * LANES)));

Vector broadcast(float x) { return x - Vector{}; }  // a sum would turn -0 into +0

Vector fma(Vector a, Vector b, Vector c) {
#if LANES == 16
  return _mm512_fmadd_ps(a, b, c);
#elif LANES == 8
  return _mm256_fmadd_ps(a, b, c);
#else
  for (int lane = 0; lane < LANES; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#endif
}

// 2^f for |f| <= 1/2.
Vector exp2_fraction(Vector f) {
  Vector p = fma(f, broadcast(0x1.5bd9b8p-10f), broadcast(0x1.3ce8b6p-7f));
  p = fma(p, f, broadcast(0x1.c6b6dap-5f));
  p = fma(p, f, broadcast(0x1.ebf9c2p-3f));
  p = fma(p, f, broadcast(0x1.62e42ap-1f));
  return fma(p, f, broadcast(1.0f));
}

// 2^x for -127 <= x <= 127. Below -126 it falls to exactly 0, without accuracy.
Vector exp2_bounded(Vector x) {
  constexpr float kRounder = 0x1.8p23f;  // a sum with it has the nearest integer in its low bits
  const Vector shifted = x + kRounder;
  return Vector(Words(exp2_fraction(x - (shifted - kRounder))) + (Words(shifted) << 23));
}

// The natural logarithm of any float32, or any float64 that isn't subnormal.
double portable_log(double x) {
  if (!(x > 0 && x < kInfinity)) return x == 0 ? -kInfinity : x > 0 ? x : kNaN;
  constexpr int64_t kSqrtHalfBits = 0x3FE6A09E667F3BCD;
  const int64_t bits = load<int64_t>(&x), exponent = (bits - kSqrtHalfBits) >> 52;
  const int64_t mantissa_bits = bits - exponent * (int64_t{1} << 52);
  const double m = load<double>(&mantissa_bits), s = (m - 1.0) / (m + 1.0), square = s * s;
  double series = 0.0;
  for (int term = 7; term >= 0; --term) series = series * square + 2.0 / (2 * term + 1);
  return static_cast<double>(exponent) * kLn2 + s * series;
}

// LANES adjacent values, as float32.
Vector widen_vector(const float* source) { return load<Vector>(source); }

Vector widen_vector(const BFloat16* source) {
#if LANES == 16
  return Vector(Words(_mm512_cvtepu16_epi32(load<__m256i>(source))) << 16);
#elif LANES == 8
  return Vector(Words(_mm256_cvtepu16_epi32(load<__m128i>(source))) << 16);
#else
  return widen4(source);
#endif
}

Vector widen_vector(const Float16* source) {
#if LANES == 16
  return _mm512_cvtph_ps(load<__m256i>(source));
#elif LANES == 8
  return _mm256_cvtph_ps(load<__m128i>(source));
#else
  return widen4(source);
#endif
}

}  // namespace
}  // namespace samebits::cpu
