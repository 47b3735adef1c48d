// How the head uses the shared GEMM. All its kernels are sm90::gemm_kernel with one tile shape, and
// differ in their operands' layouts and their epilogues.
//
// Grid: persistent clusters of one or two CTAs, which take neighbouring rows and share B's loads. A
// CTA computes 128 x 256 tiles: two consumer warpgroups hold 64 rows each and run the epilogue, and
// a producer warpgroup keeps four stages loaded.
#pragma once

#include <algorithm>

#include "linear.h"
#include "samebits/sm90/epilogue_tile.cuh"
#include "samebits/sm90/gemm.cuh"
#include "samebits/sm90/tile_scheduler.cuh"

namespace samebits::logprob {

using sm90::EpilogueTile;
using sm90::Major;

constexpr int kBlockM = 128, kBlockN = 256, kStages = 4;  // cuda.py has the first two as well

using Accumulator = sm90::Accumulator<kBlockN>;
using Scheduler = sm90::DenseScheduler<kBlockM, kBlockN>;

// The head's epilogues work on rows, each of which two neighbouring threads share. A visitor
// derives from this, and RowEpilogue calls its members in this order:
//   begin(row)                    returns the thread's State for a work item
//   prologue(acc, m, rows, n)     before a tile's product: may prefetch, or load the accumulator
//   visit(state, tile)            consumes the thread's half of its row of an epilogue tile
//   end(state, row, split)        after the work item's last tile
struct RowVisitor {
  struct State {};

  __device__ State begin(int) const { return {}; }
  __device__ void prologue(Accumulator&, int, int, int) const {}
  template <typename AnyState>
  __device__ void end(AnyState&, int, int) const {}
};

// Makes a GEMM epilogue of a visitor, which it keeps from the rows past the last.
template <typename Visitor>
struct RowEpilogue {
  using Storage = EpilogueTile::Storage;
  using State = typename Visitor::State;
  using Work = Scheduler::Work;

  Visitor visitor;
  int rows;

  __device__ __forceinline__ State begin(Work, int m) const {
    return visitor.begin(min(m + EpilogueTile::lane_row(), rows - 1));
  }

  __device__ __forceinline__ void prologue(Accumulator& acc, Work, int m, int n) const {
    visitor.prologue(acc, m, rows, n);
  }

  __device__ __forceinline__ void store(const Accumulator& acc, Work, int m, int n, State& state,
                                        Storage& storage) const {
    if (m >= rows) return;
    sm90::for_each_epilogue_tile(acc, m, n, storage, [&](const EpilogueTile& tile) {
      if (tile.row < rows) visitor.visit(state, tile);
    });
  }

  __device__ __forceinline__ void end(State& state, Work work, int m) const {
    const int row = m + EpilogueTile::lane_row();
    if (row < rows) visitor.end(state, row, work.split);
    __syncwarp();
  }
};

// Calls `body(T{})` with the operands' type.
template <typename Body>
void with_operand_type(Dtype dtype, Body&& body) {
  if (dtype == Dtype::kBFloat16) return body(__nv_bfloat16{});
  if (dtype == Dtype::kFloat16) return body(__half{});
  throw std::invalid_argument("samebits: expected bfloat16 or float16");
}

// The first tile starts `left_pad` columns before the output's first.
template <typename T, Major kMajorA, Major kMajorB, typename Visitor>
void launch_head_gemm(const Matrix& a, const Matrix& b, const Visitor& visitor, const Plan& plan,
                      Stream stream, int left_pad = 0) {
  const int64_t m = kMajorA == Major::K ? a.rows : a.columns;
  const int64_t k = kMajorA == Major::K ? a.columns : a.rows;
  const int64_t n = kMajorB == Major::K ? b.rows : b.columns;
  if (std::max({m, n, k}) > INT_MAX / 2) {
    throw std::length_error("samebits: a matrix has a size above 2^30");
  }
  Scheduler scheduler{plan.clusters, plan.cluster_size, plan.splits, plan.group_m};
  scheduler.m_blocks = int(ceil_div(m, kBlockM * plan.cluster_size));
  scheduler.n_begin = -left_pad;
  scheduler.n_end = int(n);
  scheduler.k_blocks = int(ceil_div(k, sm90::kBlockK));
  sm90::launch_gemm<sm90::GemmConfig<T, kMajorA, kMajorB, kBlockM, kBlockN, kStages>>(
      {a.data, a.rows, a.columns, a.stride}, {b.data, b.rows, b.columns, b.stride}, scheduler,
      RowEpilogue<Visitor>{visitor, int(m)}, stream);
}

}  // namespace samebits::logprob
