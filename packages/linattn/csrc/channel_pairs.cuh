// A chunk's pairs of rows, for one gate a channel. The same pass decays the stage's operands.
//
// A warp has 16 rows and goes through the channels 16 at a time. A thread's value `4 m + n` is in
// row `8 m + quad` and channel `4 quad_lane + n`: a dot product doesn't mind that order.
#pragma once

#include "decays.cuh"
#include "inverse.cuh"

namespace samebits::linattn {

struct RowsAcrossLanes {
  static __device__ constexpr int lane_mask(int level) { return level < 3 ? 4 << level : 0; }
  static __device__ constexpr int value_mask(int level) { return level == 3 ? 4 : 0; }
};

// A thread's place in a row of panels, for one slice of channels.
struct Slice {
  int offset;

  __device__ __forceinline__ uint2& at(Panel* panels, int m) const {
    return *reinterpret_cast<uint2*>(reinterpret_cast<char*>(panels) + offset + m * 8 * 128);
  }

  template <typename T>
  __device__ __forceinline__ Block load(Panel* panels) const {
    const uint2 upper = at(panels, 0), lower = at(panels, 1);
    return widened<T>(Fragment{upper.x, upper.y, lower.x, lower.y});
  }

  template <typename T>
  __device__ __forceinline__ void store(Panel* panels, const Block& values) const {
    const Fragment f = rounded<T>(values);
    at(panels, 0) = {f.x[0], f.x[1]}, at(panels, 1) = {f.x[2], f.x[3]};
  }
};

// In the order of a tensor core's operand.
template <typename T>
__device__ __forceinline__ Fragment slice_operand(const Block& values) {
  const Fragment f = rounded<T>(values);
  return {f.x[0], f.x[2], f.x[1], f.x[3]};
}

// The sums of a warp's pairs. Within 8 rows, one product gives reads and erases together.
struct PairSums {
  float own[2];               // q_t . k_t
  float fine[3][2][4];        // levels 0 to 2, for each half of the rows: two reads, two erases
  float halves[4];            // level 3
  Block reads[3], erases[3];  // with the blocks of earlier warps, nearest first

  template <typename T>
  __device__ __forceinline__ void add_level(int level, const Block& reader, const Block& eraser,
                                            const Block& writer) {
    const Fragment q = rounded<T>(reader), e = rounded<T>(eraser), k = rounded<T>(writer);
    const auto later = [&](int m) {
      return Fragment{q.x[2 * m], e.x[2 * m], q.x[2 * m + 1], e.x[2 * m + 1]};
    };
    if (level == 3) return mma<T>(halves, later(1), k.x[0], k.x[1]);
#pragma unroll
    for (int m = 0; m < 2; ++m) mma<T>(fine[level][m], later(m), k.x[2 * m], k.x[2 * m + 1]);
  }

  // `which` is 0 for the reads and 2 for the erases.
  __device__ __forceinline__ Block diagonal_block(int which) const {
    return block_of([&](int i) {
      const int m = i / 4, h = i / 2 % 2, at = which + i % 2;
      if (m != h) return h ? halves[at] : 0.0f;
      const int differing = quad() ^ (2 * quad_lane() + i % 2);
      const float near = differing >= 2 ? fine[1][m][at] : differing ? fine[0][m][at] : own[m];
      return differing >= 4 ? fine[2][m][at] : near;
    });
  }
};

// The stage comes holding q and k, and for GDN-2, b in float16 in place of the erasers. Without
// kReads it has no q, and the compiler drops the reader.
template <typename T, Rule kRule, bool kReads>
__device__ __forceinline__ void channel_pairs(Stage<kRule>& stage, Workspace<kRule>& work,
                                              float scale, int width) {
  constexpr bool kHasBeta = kRule != Rule::kGdn2;
  const int own = uniform(warp()), row = 16 * own + quad();
  const int first_offset = row * 128 + (quad_lane() * 8 ^ quad() * 16);
  const Block beta = block_of([&](int i) { return kHasBeta ? work.beta[row + i / 4 * 8] : 1; });
  PairSums sums{};
#pragma unroll 1
  for (int number = 0; 16 * number < width; ++number) {
    const Slice slice{(first_offset ^ number % 4 * 32) + number / 4 * int{sizeof(Panel)}};
    const float4* gate = &work.gates[row][4 * (number ^ row % 2) + quad_lane()];
    const Block gates = joined(gate[0], gate[8 * kWidest / 4]), k = slice.load<T>(stage.keys);
    Runs<RowsAcrossLanes> runs{block_of([&](int i) { return fast_exp(gates.x[i]); })};
    Block reader = slice.load<T>(stage.queries) * scale, writer = kHasBeta ? k * beta : k;
    Block eraser = (kHasBeta ? -k : -k * slice.load<__half>(stage.erasers())) * runs.total;
#pragma unroll
    for (int i = 0; i < 8; ++i) sums.own[i / 4] = fmaf(reader.x[i], writer.x[i], sums.own[i / 4]);
    reader = reader * runs.total;
#pragma unroll
    for (int level = 0; level < kBlockLevels; ++level) {
      sums.add_level<T>(level, kReads ? reader : eraser, eraser, writer);
      runs.merge(level, writer, reader, eraser);
    }

    // Across warps: writers are decayed to their block's end, and later rows from there.
    uint4* keys = work.keys[number % 2][0] + lane();
    float4* totals = work.totals[number % 2][0] + quad_lane();
    float* total = runs.total.x;
    keys[32 * own] = as_vector(slice_operand<T>(writer));
    if (quad() == 0) totals[4 * own] = {total[0], total[1], total[2], total[3]};
    sync_warpgroup();
#pragma unroll
    for (int distance = 1; distance < 4; ++distance) {
      const int other = (own - distance) & 3;
      const Block skipped = joined(totals[4 * other], totals[4 * other]);
      if (distance <= own) {
        const uint4 vector = keys[32 * other];
        const Fragment earlier{vector.x, vector.y, vector.z, vector.w};
        if (kReads) add_product<T>(sums.reads[distance - 1], slice_operand<T>(reader), earlier);
        add_product<T>(sums.erases[distance - 1], slice_operand<T>(eraser), earlier);
        reader = reader * skipped, eraser = eraser * skipped;
      } else {
        writer = writer * skipped, runs.total = runs.total * skipped;
      }
    }
    if (kReads) slice.store<T>(stage.queries, reader);
    slice.store<T>(stage.erasers(), eraser);
    slice.store<T>(stage.keys, writer);
    if (row == 0) {
      reinterpret_cast<float4*>(stage.decay)[4 * number + lane()] = {total[0], total[1], total[2],
                                                                     total[3]};
    }
  }

  sums.own[0] = lane_sum<4>(sums.own[0]), sums.own[1] = lane_sum<4>(sums.own[1]);
  if (kReads) keep_reads<T>(stage, own, own, sums.diagonal_block(0));
  keep_erases(work, own, own, sums.diagonal_block(2));
#pragma unroll
  for (int distance = 1; distance < 4; ++distance) {
    if (distance > own) break;
    if (kReads) stage.scores.store(own, own - distance, rounded<T>(sums.reads[distance - 1]));
    work.lower.store(own, own - distance, rounded<__half>(sums.erases[distance - 1]));
  }
}

}  // namespace samebits::linattn
