// What the head's epilogues share: turning accumulators into logits, and storing vectors.
#pragma once

#include "../elements.cuh"
#include "gemm.cuh"

namespace samebits::logprob {

// Sets the bits of the allowed ids. Bit 0 is `left_pad` columns before the weight's first row.
void mark_allowed(const Allowed& allowed, int64_t rows, int left_pad, Stream stream);

// Bias, scale, soft cap and the mask of allowed ids, in that order.
struct LogitTransform {
  const float* bias;
  float scale;
  int width;
  bool capped;
  SoftCap<true> cap;
  const uint32_t* allowed_bits;
  int words, left_pad;

  explicit LogitTransform(const Projection& projection = {{}, {}, nullptr, 1.0f}, float cap = 0.0f,
                          const Allowed& allowed = {}, int left_pad = 0)
      : bias(projection.bias),
        scale(projection.scale),
        width(int(projection.weight.rows)),
        capped(cap != 0.0f),
        cap(capped ? cap : 1.0f),
        allowed_bits(allowed.bits),
        words(allowed.words),
        left_pad(left_pad) {}

  __device__ __forceinline__ bool is_identity() const {
    return bias == nullptr && scale == 1.0f && !capped && allowed_bits == nullptr;
  }

  // One bit a column, from `column` to the end of its word.
  __device__ __forceinline__ uint32_t allowed_from(int row, int column) const {
    const unsigned bit = column + left_pad;
    return allowed_bits[int64_t{row} * words + bit / 32] >> bit % 32;
  }

  template <int N>
  __device__ __forceinline__ void bias_and_scale(float (&z)[N], int column) const {
    if (bias != nullptr && column >= 0 && column + N <= width && is_aligned(bias + column)) {
      Packed<float, N> packed;
      packed.load(bias + column);
#pragma unroll
      for (int i = 0; i < N; ++i) z[i] += __uint_as_float(packed.words[i]);
    } else if (bias != nullptr) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (static_cast<unsigned>(column + i) < width) z[i] += bias[column + i];
      }
    }
    if (scale != 1.0f) {
#pragma unroll
      for (float& value : z) value *= scale;
    }
  }

  // The logits that softmax sees. Columns outside the weight are left finite.
  template <int N>
  __device__ __forceinline__ void apply(float (&z)[N], int row, int column) const {
    bias_and_scale(z, column);
    if (capped) apply_cap(z);
    if (allowed_bits != nullptr) {
      const uint32_t allowed = allowed_from(row, column);
#pragma unroll
      for (int i = 0; i < N; ++i) z[i] = allowed >> i & 1 ? z[i] : -CUDART_INF_F;
    }
  }

  // Most vectors lie wholly below the cap, and then need no branch for each logit.
  template <int N>
  __device__ __forceinline__ void apply_cap(float (&z)[N]) const {
    bool small = true;
#pragma unroll
    for (float value : z) small &= cap.is_small(value);
    if (__all_sync(__activemask(), small)) {
#pragma unroll
      for (float& value : z) value = cap.near_zero(value);
    } else {
#pragma unroll
      for (float& value : z) value = cap(value);
    }
  }
};

struct LogitsVisitor : RowVisitor {
  LogitTransform logits;

  // Fetches the tile's bias and allowed bits during its mainloop.
  __device__ __forceinline__ void prologue(Accumulator&, int m, int rows, int n) const {
    const auto prefetch = [](const void* at) {
      asm volatile("prefetch.global.L1 [%0];" ::"l"(at));
    };
    if (logits.bias != nullptr) {
      const int column = n + threadIdx.x % kWarp * (kBlockN / kWarp);
      prefetch(logits.bias + min(max(column, 0), logits.width - 1));
    }
    if (logits.allowed_bits != nullptr) {
      const int64_t row = min(m + EpilogueTile::lane_row(), rows - 1);
      const int word = (n + logits.left_pad + EpilogueTile::lane_half() * (kBlockN - 1)) / 32;
      prefetch(logits.allowed_bits + row * logits.words + min(word, logits.words - 1));
    }
  }
};

// Whether the thread's row of an epilogue tile can be written as whole vectors.
template <typename T>
__device__ __forceinline__ bool is_full_and_aligned(const Matrix& out, const EpilogueTile& tile) {
  return is_aligned(static_cast<T*>(out.data) + tile.row * out.stride) &&
         tile.column + EpilogueTile::kColumns <= out.columns;
}

// Rounds and stores a vector. Unless kFull, it stores only the part that lies inside the matrix.
template <typename T, bool kFull>
__device__ __forceinline__ void store_vector(const Matrix& out, int row, int column,
                                             const float (&values)[kPerVector<T>]) {
  Packed<T, kPerVector<T>> packed;
  packed.from_floats(values);
  T* target = static_cast<T*>(out.data) + row * out.stride;
  kFull ? packed.store(target + column) : packed.store_window(target, column, int(out.columns));
}

}  // namespace samebits::logprob
