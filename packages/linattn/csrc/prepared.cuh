// A prepared chunk: what prepare.cu writes to global memory, and prepared_scan.cuh reads back. It
// is a stage's bytes, without the tiles that the scan can load from the inputs as they are.
#pragma once

#include "samebits/sm90/counter.cuh"
#include "samebits/sm90/grid_dependency.cuh"
#include "samebits/sm90/tma.cuh"
#include "scheduler.cuh"

namespace samebits::linattn {

template <Rule kRule>
struct PreparedLayout {
  static constexpr int kHeadBytes = kHeadTiles * sizeof(SmemTile);
  // Offsets in a stage. GDN-2's v, times w, follows the KeyStage.
  static constexpr int kQ = 0, kK = kHeadBytes, kAqk = 2 * kHeadBytes,
                       kInverse = kAqk + sizeof(SmemTile), kV = sizeof(KeyStage<kRule>);
  static constexpr bool kHasV = kRule == Rule::kGdn2;

  bool has_keys;  // q and k

  __host__ __device__ explicit PreparedLayout(bool normalize)
      : has_keys(kRule != Rule::kGdn || normalize) {}

  __host__ __device__ int first() const { return has_keys ? kQ : kAqk; }
  __host__ __device__ int bytes() const { return kV + (kHasV ? kHeadBytes : 0) - first(); }

  // Where the stage's byte `offset` is kept.
  __device__ __forceinline__ char* address(const Prepared& prepared, int64_t index,
                                           int offset) const {
    return prepared.chunks + index * bytes() + (offset - first());
  }

  // Calls `copy(offset, bytes)` for the parts of a KeyStage that a step needs.
  template <typename Copy>
  __device__ __forceinline__ void for_parts(bool uses_q, Copy copy) const {
    if (uses_q) return copy(first(), kV - first());
    if (has_keys) copy(kK, kHeadBytes);
    copy(kInverse, kV - kInverse);
  }
};

// A cached sequence may have one more chunk than its new tokens alone, so each gets a spare.
__device__ __forceinline__ int64_t prepared_index(const Sizes& sizes, const WorkTile& work,
                                                  int step) {
  return int64_t{work.first_chunk + work.number + step} * sizes.heads + work.head;
}

enum class Pass : int { kForward, kStateOnly, kBackward };

// Prepares every chunk on `ctas` SMs, in the order in which the pass will need them. The next
// kernel may start early.
void prepare_chunks(const Call& call, const Cache& cache, const ScanParams& scan, Pass pass,
                    int ctas, Stream stream);

}  // namespace samebits::linattn
