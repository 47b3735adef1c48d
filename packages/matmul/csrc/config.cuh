// A TMA kernel's compile-time shape. Its tile decides its stages.
#pragma once

#include <algorithm>

#include "epilogue.cuh"

namespace samebits::matmul {

using sm90::kBlockK;
using sm90::Major;

constexpr int kLineBytes = kBlockK * 2;  // a row of a block in shared memory

// One stage of an operand: kDepth consecutive blocks of k.
template <Major kMajor, int kExtent, int kDepth>
struct StageTile {
  using Block = sm90::OperandTile<kMajor, kExtent>;
  Block blocks[kDepth];

  __device__ __forceinline__ uint64_t smem_desc(int first_box, int k_step) const {
    constexpr int kSteps = kBlockK / sm90::kWgmmaK;
    return blocks[k_step / kSteps].smem_desc(first_box, k_step % kSteps);
  }
};

// A stage's barriers cost more than a small tile's block, so such a stage holds several. Depth
// pads k with zeros in front, which a sum over a group's rows has no means to read.
constexpr int depth_for(Major major_a, int block_m, int block_n) {
  const int fitting = 36 * 1024 / ((block_m + block_n) * kLineBytes);
  return major_a == Major::MN ? 1 : fitting >= 4 ? 4 : fitting >= 2 ? 2 : 1;
}

// Three consumers with two buffers a warp would take the room of a stage.
template <int kWgmmaRows>
using EpilogueFor = TmaEpilogue<(kWgmmaRows > 2 * sm90::kWgmmaM ? 1 : 2)>;

// As many as fit beside the epilogue's buffers and the barriers.
template <int kWgmmaRows>
constexpr int stages_for(int stage_lines) {
  const int reserved =
      kWgmmaRows / sm90::kWarpRows * sizeof(typename EpilogueFor<kWgmmaRows>::Storage) + 1024;
  return (sm90::kMaxSmemBytes - reserved) / (stage_lines * kLineBytes);
}

// A tile may have fewer rows than a wgmma. That reads on past A, into whatever follows it in the
// CTA's shared memory, which reaches only sums that are never stored.
template <typename T, Major MajorA, Major MajorB, int Rows, int BlockN,
          int Depth = depth_for(MajorA, Rows, BlockN), int BlockM = std::max(Rows, sm90::kWgmmaM)>
struct Config : sm90::GemmConfig<T, MajorA, MajorB, BlockM, BlockN,
                                 stages_for<BlockM>((Rows + BlockN) * Depth)> {
  using TileA = StageTile<MajorA, Rows, Depth>;
  using TileB = StageTile<MajorB, BlockN, Depth>;
  using Epilogue = EpilogueFor<BlockM>;
  using Tiles = Scheduler<Rows, BlockN>;
  static constexpr int kRows = Rows, kDepth = Depth, kStageK = Depth * kBlockK;
  // A small tile is stored sooner from registers.
  static constexpr bool kCanStoreByTma = std::min(Rows, BlockN) >= sm90::kBoxColumns;
};

template <typename Config>
using Storage = sm90::GemmStorage<Config, typename Config::Epilogue>;

}  // namespace samebits::matmul
