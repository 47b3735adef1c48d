// A chunk's decays. Each is the decay over some span of rows, so none can overflow, and none that
// row t's output uses depends on a later row.
#pragma once

#include "features.cuh"

namespace samebits::linattn {

// For one gate a head: one warp's running sum, in base 2, for the rows of RowScalars.
struct HeadDecays {
  float2 exponent;  // from the chunk's start through each row
  float total;

  __device__ __forceinline__ HeadDecays(const float2& gates, int rows) {
    const auto floored = [](float gate) {
      return (gate < kGateFloor ? kGateFloor : gate) * kLog2E;
    };
    const float first = floored(gates.x), second = floored(gates.y);
    float before = 0, span = first + second;
#pragma unroll
    for (int mask = 1; mask < 32; mask *= 2) {
      const float sibling = from_lane_xor(span, mask);
      if (lane() & mask) before += sibling;
      span += sibling;
    }
    exponent.x = before + first, exponent.y = exponent.x + second;
    total = __shfl_sync(~0u, rows % 2 ? exponent.x : exponent.y, (rows - 1) / 2);
  }

  __device__ __forceinline__ float2 through(float factor) const {
    return {fast_exp2(exponent.x) * factor, fast_exp2(exponent.y) * factor};
  }

  __device__ __forceinline__ float2 after(const float2& factors) const {
    return {fast_exp2(total - exponent.x) * factors.x, fast_exp2(total - exponent.y) * factors.y};
  }
};

// Block b of the decays from each column's row to each of this warp's rows. Above the diagonal it
// is to be masked by a select.
__device__ __forceinline__ Block pair_decays(const float* exponents, int b) {
  const Block earlier = by_column(exponents, b);
  return block_of(
      [&](int i) { return fast_exp2(exponents[16 * warp() + block_row(i)] - earlier.x[i]); });
}

// For one gate a channel. Two rows meet at the level of the highest bit in which they differ: they
// lie in neighbouring runs of 2^level rows, so their decay is that from the earlier row to its
// run's end, times that from there through the later row.
//
// `Rows` says where a thread's eight values lie: bit `level` of the row is bit `lane_mask(level)`
// of the lane, or else bit `value_mask(level)` of the value's number.
template <typename Rows>
struct Runs {
  Block total;  // the decay over each row's whole run

  static __device__ __forceinline__ bool is_later(int level, int i) {
    return (lane() & Rows::lane_mask(level)) || (i & Rows::value_mask(level));
  }

  static __device__ __forceinline__ Block choose(int level, const Block& later,
                                                 const Block& earlier) {
    const bool later_lane = is_later(level, 0);
    return block_of([&](int i) {
      return later_lane || (i & Rows::value_mask(level)) ? later.x[i] : earlier.x[i];
    });
  }

  // Doubles the runs, from 2^level rows. `after` stays decayed to its run's end, and each of
  // `through` from its start.
  template <typename... Blocks>
  __device__ __forceinline__ void merge(int level, Block& after, Blocks&... through) {
    const int same_run = level > 0 ? Rows::value_mask(0) : 0;  // saves shuffles
    const bool later_lane = is_later(level, 0);
    Block sibling;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (Rows::lane_mask(level)) {
        sibling.x[i] = i & same_run ? sibling.x[i ^ same_run]
                                    : from_lane_xor(total.x[i], Rows::lane_mask(level));
        multiply_if(!later_lane, after.x[i], sibling.x[i]);
        (multiply_if(later_lane, through.x[i], sibling.x[i]), ...);
      } else {
        sibling.x[i] = total.x[i ^ Rows::value_mask(level)];
        if (i & Rows::value_mask(level)) {
          ((through.x[i] *= sibling.x[i]), ...);
        } else {
          after.x[i] *= sibling.x[i];
        }
      }
    }
    total = total * sibling;
  }
};

constexpr int kBlockLevels = 4;  // those within 16 rows

}  // namespace samebits::linattn
