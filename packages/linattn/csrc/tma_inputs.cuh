// Loads a chunk's q, k and v by TMA. cp.async takes hundreds of instructions for the same, and
// holds up the other warps' shuffles and shared-memory accesses.
#pragma once

#include "samebits/sm90/tma.cuh"
#include "sequences.cuh"

namespace samebits::linattn {

// `input` is v, or grad_output in the backward scan.
struct InputDescriptors {
  TmaDescriptor q, k, input;
};

// A tensor of one token, or an expanded one, may have a stride that TMA doesn't take.
inline bool tma_can_load(const Call& call, const TokenTensor& input) {
  const auto fits = [](const TokenTensor& x) {
    return x.token_bytes > 0 && x.token_bytes % 16 == 0;
  };
  return fits(call.q) && fits(call.k) && fits(input);
}

inline InputDescriptors describe_inputs(const Call& call, const TokenTensor& input, Stream stream) {
  check(cudaSetDevice(stream.device));
  const auto describe = [](const TokenTensor& x, int width) {
    return make_floating_tma_descriptor(x.data, width, x.token_bytes / 2, kChunk);
  };
  const Sizes& sizes = call.sizes;
  return {describe(call.q, sizes.key_dim), describe(call.k, sizes.key_dim),
          describe(input, sizes.value_dim)};
}

// As `copy_rows`, for a chunk with no cached rows. One thread calls it, and must then arrive at
// `barrier`.
__device__ __forceinline__ void tma_load_rows(SmemTile* tiles, int count,
                                              const TmaDescriptor& descriptor, const TokenTensor& x,
                                              const Chunk& chunk, int head, int first_column,
                                              Mbarrier& barrier) {
  const int64_t offset = (chunk.batch * x.batch_bytes + head * x.head_bytes) >> 1;
  int4 at = floating_coord(offset, x.token_bytes >> 1, chunk.token, chunk.token + chunk.count);
  barrier.expect_tx(count * sizeof(SmemTile));
#pragma unroll
  for (int p = 0; p < kHeadTiles; ++p) {
    at.x = first_column + p * kTileWidth;
    if (p < count) tma_load_4d(tiles + p, descriptor, at, barrier);
  }
}

}  // namespace samebits::linattn
