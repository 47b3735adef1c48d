// What the two warpgroups of decode.cu share.
#pragma once

#include "samebits/sm90/mbarrier.cuh"
#include "sequences.cuh"
#include "state.cuh"

namespace samebits::linattn {

constexpr int kDecodeThreads = 2 * kWarpgroupThreads;
constexpr int kMaxDecodeHeads = 64;        // for one CTA
constexpr int kSlices = kMaxHeadDim / 16;  // of 16 channels, which one mma sums

// One head of one sequence.
struct alignas(16) DecodeHead {
  int sequence, slot, head, key_head;
  int row;           // the new token's, in the open chunk
  bool appends_key;  // the first of the heads that share a key does

  __device__ __forceinline__ float* state(const Sizes& sizes, const ScanParams& scan) const {
    return state_at(scan.state_in + slot * scan.state_in_stride, sizes, 0, head);
  }

  __device__ __forceinline__ char* token(const TokenTensor& x, int own_head) const {
    return address(x, sequence, 0, own_head);
  }

  template <typename Value>
  __device__ __forceinline__ void append(const TokenTensor& cached, uint32_t channel,
                                         Value value) const {
    reinterpret_cast<Value*>(address(cached, slot, row, head))[channel] = value;
  }
};

// The tiles have the open chunk's rows up to the new token's, and zeros to the end of its block. v
// is multiplied by w, and the consumer replaces it by the residuals.
struct CommonDecodeStorage {
  SmemTile k_tiles[kHeadTiles], v_tiles[kHeadTiles], inverse;
  CommonProducerStorage scratch;
  uint2 q[kSlices][4];    // the new token's
  uint16_t a_qk[kChunk];  // its row of a_qk, whose entries past the diagonal are undefined
  DecodeHead heads[kMaxDecodeHeads];  // the CTA's
  // Each barrier has one phase a head. The producer arrives at these once the keys and gates are
  // here (channel gates only), once the residuals can be computed, and once the inverse is done.
  Mbarrier keys_loaded, keys_ready, inverse_ready;
  // The consumer arrives at these once the next head may overwrite the keys and gates, and the
  // rest.
  Mbarrier keys_released, released;
};

// With channel gates, the producer applies the decays to q. If the token fills its chunk, it also
// turns k into k_write, and writes `decay`.
template <Rule kRule>
struct DecodeStorage : CommonDecodeStorage {
  SmemTile block_keys[kHeadTiles];  // k_write, decayed to its block's end. At first GDN-2's b
  // Log decays, then -k_erase. Odd rows swap each two slices, against bank conflicts.
  float4 gates[kChunk][kMaxHeadDim / 4];
  float4 block_decays[4][kSlices][4], block_query[kSlices][4];
  float decay[kMaxHeadDim];

  // A thread's four channels of a slice, in row `8 m + quad` of a block. `id` is its lane.
  __device__ __forceinline__ float4& own_gates(int block, int slice, int m, uint32_t id = lane()) {
    return gates[16 * block + 8 * m + id / 4][id % 8 ^ 4 * slice];
  }

  // The same memory at last has a slice of -k_erase, rounded: the upper row, then the lower.
  __device__ __forceinline__ uint4& k_erase(int block, int slice) {
    return reinterpret_cast<uint4&>(own_gates(block, slice, 0));
  }
};

// With a scalar gate, the factors are those of a Stage.
template <>
struct DecodeStorage<Rule::kGdn> : CommonDecodeStorage {
  alignas(8) float k_erase_scale[kChunk], k_write_scale[kChunk];
  float decay;
};

}  // namespace samebits::linattn
