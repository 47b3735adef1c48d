// From a product's sums to logits.
#pragma once

#include "../elements.cuh"
#include "product.cuh"

namespace samebits::logprob {

// Sets the bits of the allowed ids. Bit 0 is `skew` columns before the weight's first row.
void mark_allowed(const Allowed& allowed, int64_t rows, int skew, Stream stream);

struct LogitMaker {
  const float* bias = nullptr;
  float scale = 1.0f;
  int width = 0;
  float cap = 0.0f;
  const uint32_t* allowed_bits = nullptr;
  int words = 0, skew = 0;

  __device__ __forceinline__ bool are_the_sums() const {
    return bias == nullptr && scale == 1.0f && cap == 0.0f && allowed_bits == nullptr;
  }

  // One bit a column, from `column` to the end of its word.
  __device__ __forceinline__ uint32_t allowed_from(int row, int column) const {
    const unsigned bit = column + skew;
    return allowed_bits[int64_t{row} * words + bit / 32] >> bit % 32;
  }

  template <int N>
  __device__ __forceinline__ void project(float (&z)[N], int column) const {
    if (bias != nullptr) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (static_cast<unsigned>(column + i) < width) z[i] += __ldg(bias + column + i);
      }
    }
    if (scale != 1.0f) {
#pragma unroll
      for (float& value : z) value *= scale;
    }
  }

  // The logits that softmax sees. Columns outside the weight are left finite.
  template <int N>
  __device__ __forceinline__ void finish(float (&z)[N], int row, int column) const {
    project(z, column);
    if (allowed_bits != nullptr) {
      const uint32_t allowed = allowed_from(row, column);
#pragma unroll
      for (int i = 0; i < N; ++i) z[i] = allowed >> i & 1 ? z[i] : -CUDART_INF_F;
    }
    if (cap != 0.0f) {
      const SoftCap<true> capped(cap);
#pragma unroll
      for (float& value : z) value = capped(value);
    }
  }
};

// Whether a slab's row can be written as whole vectors.
template <typename T>
__device__ __forceinline__ bool fits_whole(const Matrix& out, const Slab& slab) {
  return is_aligned(static_cast<T*>(out.data) + slab.row * out.stride) &&
         slab.column + kSlabColumns <= out.columns;
}

// Rounds a run, and writes it: unless it is Whole, the part that lies inside the matrix.
template <typename T, bool Whole>
__device__ __forceinline__ void store_run(const Matrix& out, int row, int column,
                                          const float (&run)[kPerVector<T>]) {
  Packed<T, kPerVector<T>> packed;
  packed.from_floats(run);
  T* target = static_cast<T*>(out.data) + row * out.stride;
  Whole ? packed.store(target + column) : packed.store_window(target, column, int(out.columns));
}

}  // namespace samebits::logprob
