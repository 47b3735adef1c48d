// The compile-time shape of a GEMM, and the tile that a scheduler hands to its mainloop.
#pragma once

#include "samebits/sm90/tma.cuh"
#include "samebits/sm90/warpgroup.cuh"
#include "samebits/sm90/wgmma.cuh"

namespace samebits::sm90 {

constexpr int kBlockK = kBoxColumns;

// Where a tile starts in one operand. `mn` is m for A, and n for B.
struct OperandCoord {
  int mn, k = 0, batch = 0;
};

// A CTA's share of the output: `k_blocks` blocks of kBlockK, at least one, are summed from `a` and
// `b` on. The CTAs of a cluster have the same `b` and `k_blocks`.
struct Tile {
  OperandCoord a, b;
  int k_blocks;
};

// One stage of an operand in shared memory: kExtent values of m or n, by kBlockK.
template <Major kMajor, int kExtent>
struct alignas(1024) OperandTile {
  static_assert(kExtent % (kMajor == Major::K ? 8 : kBoxColumns) == 0);
  // Several boxes let the CTAs of a cluster each load a part.
  static constexpr int kBoxExtent = kExtent % kBoxColumns == 0 ? kBoxColumns : kExtent;
  static constexpr int kBoxes = kExtent / kBoxExtent, kBoxBytes = kBoxExtent * kBlockK * 2;

  char boxes[kBoxes][kBoxBytes];

  static TmaDescriptor tma_descriptor(const TmaTensor& tensor) {
    return make_tma_descriptor(tensor, kMajor == Major::K ? kBoxExtent : kBlockK);
  }

  static __device__ __forceinline__ TmaCoord box_coord(OperandCoord start, int box, int k) {
    const int mn = start.mn + box * kBoxExtent;
    return kMajor == Major::K ? TmaCoord{start.k + k, mn, start.batch}
                              : TmaCoord{mn, start.k + k, start.batch};
  }

  __device__ __forceinline__ uint64_t smem_desc(int first_box, int k_step) const {
    return make_tile_desc<kMajor>(boxes[first_box], k_step, kBoxBytes);
  }
};

// The consumer warpgroups divide the kBlockM rows between them. No bit depends on any of the sizes.
template <typename T, Major MajorA, Major MajorB, int BlockM, int BlockN, int Stages,
          int Consumers = BlockM / kWgmmaM>
struct GemmConfig {
  static_assert(BlockM % (Consumers * kWgmmaM) == 0 && BlockN <= 256);
  static_assert(Stages >= 2, "a stage is released only once the next one's wgmmas have started");

  using Element = T;
  using TileA = OperandTile<MajorA, BlockM>;
  using TileB = OperandTile<MajorB, BlockN>;
  static constexpr Major kMajorA = MajorA, kMajorB = MajorB;
  static constexpr int kBlockM = BlockM, kBlockN = BlockN, kStages = Stages;
  static constexpr int kStageK = kBlockK;  // a kernel with its own producer may raise it
  static constexpr int kMmasM = BlockM / Consumers / kWgmmaM;  // a consumer's, at each step of k
  static constexpr int kConsumerWarps = Consumers * kWarpgroupWarps;
  static constexpr int kThreads = (Consumers + 1) * kWarpgroupThreads;

  // Registers a thread. The producer gives up its own where the accumulators take over half.
  static constexpr int kLaunchRegisters = 65536 / kThreads / 8 * 8;
  static constexpr bool kReallocates = Consumers > 1 && kMmasM* BlockN > kLaunchRegisters;
  static constexpr int kProducerRegisters = kReallocates ? 40 : kLaunchRegisters;
  static constexpr int kConsumerRegisters =
      (kLaunchRegisters * (Consumers + 1) - kProducerRegisters) / Consumers / 8 * 8;
};

}  // namespace samebits::sm90
