// Keeps a token that overflows from reaching the tokens before it.
//
// The products with `inverse` and `a_qk` multiply later tokens by zero, and 0 x inf is NaN. Either
// shows in v_new, so one test of it finds both. In that rare case a warp recomputes v_new without
// the bad tokens, and sets their outputs to NaN. No finite result changes.
#pragma once

#include "tiles.cuh"

namespace samebits::linattn {

// Whether the warp has a value that isn't finite. Zero times such a value is NaN.
template <typename T>
__device__ __forceinline__ bool any_overflow(const OperandTile& x) {
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  Pair zeros[2] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const Pair& pair = reinterpret_cast<const Pair&>(x.frag[i / 4].x[i % 4]);
    zeros[i % 2] = __hfma2(pair, Pair{}, zeros[i % 2]);
  }
  return __any_sync(kAllLanes, !__hbeq2(zeros[0], zeros[1]));
}

// Where each value channel first overflows, in tiles of channels x tokens.
struct FirstOverflow {
  int token[2] = {kChunk, kChunk};  // for the thread's two rows

  // Whether value i of fragment b is at or after its row's first overflow.
  __device__ __forceinline__ bool reaches(int b, int i) const {
    return 16 * b + frag_column(i) >= token[i / 2 % 2];
  }

  // Finds the values that aren't finite in the warp's part of a transposed tile, and zeroes each
  // channel from its first overflow on.
  template <typename T>
  __device__ __forceinline__ void drop(SmemTile& tile) {
    __syncwarp();
#pragma unroll 1
    for (int b = 0; b < 4; ++b) {
      const AccFragment x = upcast<T>(tile.load_transposed(b, warp()));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (!isfinite(x.x[i])) token[i / 2 % 2] = min(token[i / 2 % 2], 16 * b + frag_column(i));
      }
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        token[h] = min(token[h], shfl_xor(token[h], 1));
        token[h] = min(token[h], shfl_xor(token[h], 2));
      }
      const AccFragment kept = make_acc([&](int i) { return reaches(b, i) ? 0.0f : x.x[i]; });
      tile.store_transposed(b, warp(), downcast<T>(kept));
    }
    __syncwarp();
  }
};

// A thread's FirstOverflow in one register. It is 0 in all of a warp or in none.
using Overflows = uint32_t;

// The next two are out of line, since the usual path misses the instruction cache when it jumps
// over code.

// Replaces the warp's residuals in `tile` by `v_new = inverse residual`, with zeros from each
// channel's first overflow on. The others get their usual bits: mma.sync rounds as wgmma does.
template <typename T>
__device__ __noinline__ Overflows v_new_before_overflow(SmemTile& tile, SmemTile& inverse) {
  FirstOverflow overflow;
  overflow.drop<T>(tile);
#pragma unroll 1
  for (int b = 3; b >= 0; --b) {
    AccFragment sum{};
#pragma unroll 1
    for (int k = 0; k <= b; ++k)
      warp_gemm<T>(sum, tile.load_transposed(k, warp()), inverse.load(b, k));
    tile.store_transposed(b, warp(), downcast<T>(sum));
  }
  overflow.drop<T>(tile);
  return 1 << 16 | overflow.token[1] << 8 | overflow.token[0];
}

// Sets the tokens that were dropped to NaN, in the warp's part of the transposed output.
template <typename T>
__device__ __noinline__ void mark_overflows(SmemTile& tile, Overflows overflows) {
  const FirstOverflow overflow{int(overflows % 256), int(overflows / 256 % 256)};
  __syncwarp();
#pragma unroll 1
  for (int b = 0; b < 4; ++b) {
    const AccFragment x = upcast<T>(tile.load_transposed(b, warp()));
    const AccFragment marked =
        make_acc([&](int i) { return overflow.reaches(b, i) ? NAN : x.x[i]; });
    tile.store_transposed(b, warp(), downcast<T>(marked));
  }
}

// The rest is for the products that build the inverse, whose operands are float16.

__device__ __forceinline__ __half2 as_half2(uint32_t bits) {
  return reinterpret_cast<const __half2&>(bits);
}

__device__ __forceinline__ uint32_t as_bits(__half2 pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}

// Gives inf and NaN the largest finite magnitude.
__device__ __forceinline__ Fragment saturate(const Fragment& f) {
  const __half2 limit{65504.0f, 65504.0f};
  const auto clamp = [&](int i) {
    return as_bits(__hmin2(__hmax2(as_half2(f.x[i]), __hneg2(limit)), limit));
  };
  return {clamp(0), clamp(1), clamp(2), clamp(3)};
}

// Returns f, with NaN wherever `probe` isn't finite.
__device__ __forceinline__ Fragment nan_unless_finite(const Fragment& f, const Fragment& probe) {
  const auto add_zero = [&](int i) {
    return as_bits(__hfma2(as_half2(probe.x[i]), as_half2(0), as_half2(f.x[i])));
  };
  return {add_zero(0), add_zero(1), add_zero(2), add_zero(3)};
}

}  // namespace samebits::linattn
