// Vectors, and conversions to and from float32. LANES is 4 on any CPU, 8 with AVX2 and 16 with
// AVX-512.
#pragma once

#include <cstdint>
#include <cstring>

#if LANES > 4
#include <immintrin.h>
#endif

namespace samebits::cpu {
namespace {  // each instruction set needs its own copy, which the linker must not merge

using Vector = float __attribute__((vector_size(4 * LANES)));
using Float4 = float __attribute__((vector_size(16)));
using Word4 = uint32_t __attribute__((vector_size(16)));
using Half8 = uint16_t __attribute__((vector_size(16)));
using Long2 = uint64_t __attribute__((vector_size(16)));

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class T>
T load(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
void store(void* target, T value) {
  std::memcpy(target, &value, sizeof value);
}

Float4 widen4(const float* source) { return load<Float4>(source); }

// Picks lanes by number, counting on from a's into b's.
template <int... kLane, class V>
V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kLane...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kLane...});
#endif
}

// Four 16-bit values, each in the high half of a word.
Word4 load_high_halves(const void* source) {
  const Half8 halves = Half8(Long2{load<uint64_t>(source), 0});
  return Word4(shuffle<0, 8, 1, 9, 2, 10, 3, 11>(Half8{}, halves));
}

Float4 widen4(const BFloat16* source) { return Float4(load_high_halves(source)); }

Float4 widen4(const Float16* source) {
#if LANES > 4
  return _mm_cvtph_ps(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source)));
#else
  const Word4 bits = load_high_halves(source) >> 16;
  const Word4 exponent = bits & 0x7c00, rebias = Word4{} + ((127 - 15) << 23);
  const Word4 is_subnormal = Word4(exponent == 0), is_special = Word4(exponent == 0x7c00);
  const Word4 normal = ((bits & 0x7fff) << 13) + rebias + (rebias & is_special);
  const Word4 subnormal = Word4(Float4(normal + (1 << 23)) - 0x1p-14f);
  return Float4((subnormal & is_subnormal) | (normal & ~is_subnormal) | (bits & 0x8000) << 16);
#endif
}

template <class T>
float widen(T value) {
  const T four[4] = {value};
  return widen4(four)[0];
}

// Each `narrow` rounds to nearest even.
void narrow(float value, float* target) { *target = value; }

void narrow(float value, BFloat16* target) {
  const uint32_t bits = load<uint32_t>(&value);
  target->bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

void narrow(float value, Float16* target) {
  const uint32_t bits = load<uint32_t>(&value), size = bits & 0x7fffffff;
  const float magnitude = load<float>(&size);
  const float shifted = magnitude + 0.5f;  // its last place is a subnormal float16's
  uint32_t half = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  if (magnitude < 0x1p-14f) half = load<uint32_t>(&shifted) & 0x7ff;
  if (magnitude >= 0x1p16f) half = 0x7c00;
  if (value != value) half = 0x7e00;
  target->bits = half | (bits >> 16 & 0x8000);
}

}  // namespace
}  // namespace samebits::cpu
