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

inline TmaDescriptor describe_input(const TokenTensor& x, int width) {
  return make_floating_tma_descriptor(x.data, width, x.token_bytes / 2, kChunk);
}

// It also sets the device, which every descriptor needs.
inline InputDescriptors describe_inputs(const Call& call, const TokenTensor& input, Stream stream) {
  check(cudaSetDevice(stream.device));
  const Sizes& sizes = call.sizes;
  return {describe_input(call.q, sizes.key_dim), describe_input(call.k, sizes.key_dim),
          describe_input(input, sizes.value_dim)};
}

// The coordinates of token 0 of an input's head. Tokens from `end` on arrive as zeros.
__device__ __forceinline__ int4 head_origin(const TokenTensor& x, int batch, int head, int end) {
  const int64_t bytes = batch * x.batch_bytes + head * x.head_bytes;
  return floating_coord(bytes >> 1, x.token_bytes >> 1, 0, end);
}

// One thread loads `count` tiles, of the rows from `token` on. `barrier` must expect their bytes.
__device__ __forceinline__ void tma_load_tiles(SmemTile* tiles, const TmaDescriptor& descriptor,
                                               int4 origin, int token, Mbarrier& barrier,
                                               int first_column = 0, int count = kHeadTiles) {
#pragma unroll
  for (int p = 0; p < kHeadTiles; ++p) {
    const int4 at{first_column + p * kTileWidth, origin.y + token, origin.z, origin.w};
    if (p == 0 || p < count) tma_load_4d(tiles + p, descriptor, at, barrier);
  }
}

// As `copy_rows`, for a chunk with no cached rows. One thread calls it, and must then arrive at
// `barrier`.
__device__ __forceinline__ void tma_load_rows(SmemTile* tiles, int count,
                                              const TmaDescriptor& descriptor, const TokenTensor& x,
                                              const Chunk& chunk, int head, int first_column,
                                              Mbarrier& barrier) {
  const int4 origin = head_origin(x, chunk.batch, head, chunk.token + chunk.count);
  barrier.expect_tx(count * sizeof(SmemTile));
  tma_load_tiles(tiles, descriptor, origin, chunk.token, barrier, first_column, count);
}

}  // namespace samebits::linattn
