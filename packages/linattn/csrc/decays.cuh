// The decays within a chunk. Each is a product over a span of rows, never a quotient, so none can
// overflow. None that row t's output uses depends on a later row.
#pragma once

#include "inputs.cuh"

namespace samebits::linattn {

// For a scalar gate: one warp's cumulative sum of log2 decays, with two rows a lane.
struct ScalarGateDecays {
  float2 cumsum;  // from the chunk's start through each row
  float total;

  __device__ __forceinline__ ScalarGateDecays(const float2& gates, int rows) {
    const auto floored = [](float gate) {
      return (gate < kGateFloor ? kGateFloor : gate) * kLog2E;
    };
    const float first = floored(gates.x), second = floored(gates.y);
    float before = 0, span = first + second;
#pragma unroll
    for (int mask = 1; mask < 32; mask *= 2) {
      const float sibling = shfl_xor(span, mask);
      if (lane() & mask) before += sibling;
      span += sibling;
    }
    cumsum.x = before + first, cumsum.y = cumsum.x + second;
    total = __shfl_sync(~0u, rows % 2 ? cumsum.x : cumsum.y, (rows - 1) / 2);
  }

  __device__ __forceinline__ float2 from_start(float factor) const {
    return {fast_exp2(cumsum.x) * factor, fast_exp2(cumsum.y) * factor};
  }

  __device__ __forceinline__ float2 to_end(const float2& factors) const {
    return {fast_exp2(total - cumsum.x) * factors.x, fast_exp2(total - cumsum.y) * factors.y};
  }
};

// Fragment b of the decays from row j to row t, at [t, j]. The caller must mask the part above the
// diagonal with a select, since it may be inf.
__device__ __forceinline__ AccFragment pair_decays(const float* g_cumsum, int b) {
  const AccFragment earlier = broadcast_columns(g_cumsum, b);
  return make_acc(
      [&](int i) { return fast_exp2(g_cumsum[16 * warp() + frag_row(i)] - earlier.x[i]); });
}

// For channel gates, the decay between two rows depends on the channel, so it has to go into the
// operands of a product. A pair's level is the highest bit in which its rows differ. The two rows
// then lie in neighbouring segments of 2^level rows, and both are decayed to the boundary between
// those. One product serves all pairs of a level.
//
// `Rows` describes the layout of a thread's eight values: bit `level` of the row is bit
// `lane_mask(level)` of the lane, or else bit `value_mask(level)` of the value's index.
template <typename Rows>
struct SegmentDecays {
  AccFragment total;  // the decay over each row's whole segment

  static __device__ __forceinline__ bool is_later(int level, int i) {
    return (lane() & Rows::lane_mask(level)) || (i & Rows::value_mask(level));
  }

  static __device__ __forceinline__ AccFragment choose(int level, const AccFragment& later,
                                                       const AccFragment& earlier) {
    const bool later_lane = is_later(level, 0);
    return make_acc([&](int i) {
      return later_lane || (i & Rows::value_mask(level)) ? later.x[i] : earlier.x[i];
    });
  }

  // Merges pairs of segments of 2^level rows. `to_end` stays decayed to its segment's end, and each
  // of `from_start` from its start.
  template <typename... Blocks>
  __device__ __forceinline__ void merge(int level, AccFragment& to_end, Blocks&... from_start) {
    const int same_segment = level > 0 ? Rows::value_mask(0) : 0;  // saves shuffles
    const bool later_lane = is_later(level, 0);
    AccFragment sibling;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (Rows::lane_mask(level)) {
        sibling.x[i] = i & same_segment ? sibling.x[i ^ same_segment]
                                        : shfl_xor(total.x[i], Rows::lane_mask(level));
        multiply_if(!later_lane, to_end.x[i], sibling.x[i]);
        (multiply_if(later_lane, from_start.x[i], sibling.x[i]), ...);
      } else {
        sibling.x[i] = total.x[i ^ Rows::value_mask(level)];
        if (i & Rows::value_mask(level)) {
          ((from_start.x[i] *= sibling.x[i]), ...);
        } else {
          to_end.x[i] *= sibling.x[i];
        }
      }
    }
    total = total * sibling;
  }
};

constexpr int kBlockLevels = 4;  // the levels within 16 rows

}  // namespace samebits::linattn
