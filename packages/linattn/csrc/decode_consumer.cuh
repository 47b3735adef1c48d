// The decode step's consumer: everything that depends on the state. As in the scan, each product is
// transposed, and a warp has 16 of every 64 value channels.
#pragma once

#include "decode_intra.cuh"
#include "samebits/sm90/cache_policy.cuh"
#include "state.cuh"

namespace samebits::linattn {

// A head's state, rounded, as operands of mma.sync.
struct RoundedState {
  static constexpr int kFragments = kHeadTiles * kSlices;

  Fragment fragments[kFragments] = {};

  __device__ __forceinline__ const Fragment& slice(int h, int index) const {
    return fragments[h * kSlices + index];
  }

  // Keeps kInFlight slices in flight. A thread takes four neighbouring channels of a slice. That
  // isn't the scan's order, but one mma's sum doesn't depend on the order of its 16 terms.
  template <typename T, int kInFlight>
  __device__ __forceinline__ void load(const Sizes& sizes, const float* matrix, uint64_t policy) {
    constexpr int kKept = kFragments - kInFlight;
#pragma unroll 1
    for (uint32_t first = 0; first < kFragments; first += kInFlight) {
      float4 fours[2][kInFlight] = {};
      unrolled<2>([&](int m) {
        const int row = first / kSlices * kTileWidth + 16 * warp() + 8 * m + quad();
        const int channel = first % kSlices * 16 + 4 * quad_lane();
        const auto* source =
            reinterpret_cast<const float4*>(matrix + row * sizes.key_dim + channel);
        const int end = row < sizes.value_dim ? sizes.key_dim - channel : 0;
        unrolled<kInFlight>([&](int i) {
          if (16 * i < end) fours[m][i] = load_with_policy(source + 4 * i, policy);
        });
      });
      // Registers can't be indexed by `first`, so the earlier fragments move down.
      unrolled<kKept>([&](int i) { fragments[i] = fragments[i + kInFlight]; });
      unrolled<kInFlight>([&](int i) {
        fragments[kKept + i] = slice_operand<T>(concat(fours[0][i], fours[1][i]));
      });
    }
  }
};

// Replaces v by the residuals, and by zeros in the blocks without tokens. mma.sync rounds as wgmma
// does, and needs fewer registers beside the state.
template <typename T, Rule kRule>
__device__ __forceinline__ void store_residuals(DecodeStorage<kRule>& smem,
                                                const RoundedState& state, int last_block) {
#pragma unroll 1
  for (int block = 0; block <= last_block; ++block) {
    AccFragment k_state[kHeadTiles] = {};
    Fragment v[kHeadTiles];
    unrolled<kHeadTiles>([&](int h) { v[h] = smem.v_tiles[h].load_transposed(block, warp()); });
    unrolled<kSlices>([&](int slice) {
      Fragment keys;
      if constexpr (kRule == Rule::kGdn) {
        keys = load_slice(smem.k_tiles, block, slice);
      } else {
        const uint4 vector = smem.k_erase(block, slice);
        keys = {vector.x, vector.z, vector.y, vector.w};
      }
      unrolled<kHeadTiles>([&](int h) { warp_gemm<T>(k_state[h], state.slice(h, slice), keys); });
    });
    unrolled<kHeadTiles>([&](int h) {
      AccFragment residual = upcast<T>(v[h]);
      if constexpr (kRule == Rule::kGdn) {
        residual = fma(k_state[h], broadcast_columns(smem.k_erase_scale, block), residual);
      } else {
        residual = residual + k_state[h];
      }
      smem.v_tiles[h].store_transposed(block, warp(), downcast<T>(residual));
    });
  }
#pragma unroll 1
  for (int block = last_block + 1; block < 4; ++block) {
    for (SmemTile& tile : smem.v_tiles) tile.store(block, warp(), Fragment{});
  }
}

// Adds the new row's `a_qk v_new` to 16 value channels of `q S`, and returns the thread's two.
//
// Rows after the new one are left out, even if they aren't finite. Odd columns take zeros for
// a_qk, and so become NaN where v_new has overflowed: the scan gives NaN there too.
template <typename T>
__device__ __forceinline__ uint32_t finish_output(const float2& from_state, const AccTile& v_new,
                                                  const uint16_t* a_qk, int row) {
  float sum[4] = {from_state.x, 0, from_state.y, 0};
  const uint32_t* pairs = reinterpret_cast<const uint32_t*>(a_qk) + quad_lane();
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    Fragment values = downcast<T>(v_new.frag[b]);
    uint32_t weights[2];
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      const int absent = max(16 * b + frag_column(4 * m) + 1 - row, 0);
      const uint32_t mask = __funnelshift_rc(~0u, 0, 16 * absent);
      values.x[2 * m] &= mask, values.x[2 * m + 1] &= mask;
      weights[m] = pairs[8 * b + 4 * m] & mask & (quad() % 2 - 1);
    }
    mma_m16n8k16<T>(sum, values, weights[0], weights[1]);
  }
  return pack_pair<T>(sum[0] + sum[1] + 0.0f, sum[2] + sum[3] + 0.0f);  // the scan never gives -0
}

// For the token that fills its chunk: `S = decay S + k_write^T v_new`.
template <typename T, Rule kRule>
__device__ __forceinline__ void advance_state(DecodeStorage<kRule>& smem, const Sizes& sizes,
                                              float* matrix, const AccTile (&v_new)[kHeadTiles]) {
  const auto update_of = [&](const AccTile& rows) {
    if constexpr (kRule == Rule::kGdn) {
      return make_operand([&](int b) {
        return downcast<T>(rows.frag[b] * broadcast_columns(smem.k_write_scale, b));
      });
    } else {
      return downcast<T>(rows);
    }
  };
  OperandTile update = update_of(v_new[0]);
  const OperandTile second = update_of(v_new[1]);
#pragma unroll 1
  for (int start = 0; start < sizes.value_dim; start += kTileWidth, update = second) {
    State state;
    state.fill(0);
    state.load(sizes, matrix, start);
#pragma unroll
    for (int b = 0; b < 4 * kHeadTiles; ++b) {
      AccFragment& block = state.tiles[b / 4].frag[b % 4];
      if constexpr (kRule == Rule::kGdn) {
        block = block * smem.decay;
      } else {
        block = block * broadcast_columns(smem.decay, b);
      }
    }
    warpgroup_arrive(update, state.tiles[0], state.tiles[1]);
    state.issue_accumulate<T>(update, smem.k_tiles);
    warpgroup_commit_batch();
    warpgroup_wait<0>(state.tiles[0], state.tiles[1]);
    state.store(sizes, matrix, start);
  }
}

template <typename T, Rule kRule>
__device__ __forceinline__ void consume_head(DecodeStorage<kRule>& smem, const Call& call,
                                             const ScanParams& scan, const DecodeHead& work,
                                             int parity) {
  const Sizes& sizes = call.sizes;
  // A load in flight holds lines of L1, of which channel gates leave 28 KB. A load that finds none
  // free holds up every warp's shuffles and shared-memory accesses. So there the state comes in
  // smaller parts, and after the keys. With a scalar gate, the registers are the limit.
  constexpr int kInFlight = kRule == Rule::kGdn ? kSlices : kSlices / 2;
  if (kRule != Rule::kGdn) smem.keys_loaded.wait(parity);
  const bool fills_chunk = work.row == kChunk - 1;  // and so reads the state and keys again
  RoundedState state;
  state.load<T, kInFlight>(sizes, work.state(sizes, scan),
                           fills_chunk ? evict_normal_policy() : evict_first_policy());

  smem.keys_ready.wait(parity);
  const int row = warp_uniform(work.row);
  store_residuals<T>(smem, state, row / 16);
  float q_state[kHeadTiles][4] = {};
  unrolled<kSlices>([&](int slice) {
    unrolled<kHeadTiles>(
        [&](int h) { add_query_product<T>(q_state[h], state.slice(h, slice), smem, slice); });
  });
  float2 from_state[] = {{q_state[0][0], q_state[0][2]}, {q_state[1][0], q_state[1][2]}};
  if constexpr (kRule == Rule::kGdn) {
    const float q_scale = fast_exp2(smem.scratch.g_cumsum[row]) * call.scale;
    for (float2& pair : from_state) pair.x *= q_scale, pair.y *= q_scale;
  }
  if (!fills_chunk) smem.keys_released.arrive();
  fence_proxy_async();
  warpgroup_sync();

  smem.inverse_ready.wait(parity);
  AccTile v_new[kHeadTiles];
  warpgroup_arrive();
  unrolled<kHeadTiles>([&](int h) {
    warpgroup_gemm<T, Major::MN, Major::K>(v_new[h], smem.v_tiles[h], smem.inverse, kZeroInit);
  });
  warpgroup_commit_batch();
  const uint32_t channel = 16 * warp() + quad();
  uint16_t* target = reinterpret_cast<uint16_t*>(work.token(scan.output, work.head)) + channel;
  const int channels = quad_lane() == 0 ? sizes.value_dim - channel : 0;
  warpgroup_wait<0>(v_new[0], v_new[1]);
  const uint32_t pairs[] = {finish_output<T>(from_state[0], v_new[0], smem.a_qk, row),
                            finish_output<T>(from_state[1], v_new[1], smem.a_qk, row)};
  unrolled<kHeadTiles>([&](int h) {
    if (h * kTileWidth < channels) target[h * kTileWidth] = pairs[h];
    if (h * kTileWidth + 8 < channels) target[h * kTileWidth + 8] = pairs[h] >> 16;
  });
  if (__builtin_expect(fills_chunk, false)) {
    advance_state<T>(smem, sizes, work.state(sizes, scan), v_new);
    smem.keys_released.arrive();
  }
  smem.released.arrive();
}

}  // namespace samebits::linattn
