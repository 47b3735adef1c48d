// What the two warpgroups of decode.cu share.
#pragma once

#include "samebits/sm90/named_barrier.cuh"
#include "sequences.cuh"
#include "stage.cuh"

namespace samebits::linattn {

constexpr int kDecodeThreads = 2 * kWarpgroupThreads;

// The warpgroups' own barriers are 1 and 2.
enum DecodeBarrier { kRowKnown = 3, kTokenStored, kKeysReady, kInverseReady, kSliceExchanged };

// The head that a CTA decodes.
struct DecodeHead {
  int sequence, slot, head, key_head;
  bool appends_key;  // the first of the heads that share it does
  int mode;                  // DEV
  unsigned long long* marks;  // DEV
  __device__ __forceinline__ void mark(int i) const {
#ifdef TIMERS
    if (marks && threadIdx.x % 128 == 0) marks[blockIdx.x * 16 + i] = clock64();
#endif
  }

  __device__ __forceinline__ char* token(const TokenTensor& x, int own_head) const {
    return address(x, sequence, 0, own_head);
  }

  template <typename Value>
  __device__ __forceinline__ void append(const TokenTensor& cached, uint32_t row, uint32_t channel,
                                         Value value) const {
    reinterpret_cast<Value*>(address(cached, slot, row, head))[channel] = value;
  }
};

__device__ __forceinline__ int get_slot(const Cache& cache, int number) {
  if (!cache.slots.data) return number;
  const int64_t slot = index_at(cache.slots, number);
  return slot < kPadding || slot >= cache.slot_count ? kMalformed : slot;
}

// The open chunk's rows up to the new token's, and zeros after it. v is held multiplied by w.
template <Rule kRule>
struct CommonDecodeStorage {
  SmemTile k_tiles[kHeadTiles], v_tiles[kHeadTiles], inverse;
  ProducerStorage<kRule> scratch;
  uint4 q[kMaxHeadDim / kVector];  // the new token's
  uint16_t a_qk[kChunk];           // its row of a_qk. Entries past the diagonal are undefined
  int row;                         // its row in the chunk
};

// With channel gates, q and k_tiles end as the decayed q and -k_erase. The rest is for a token that
// fills its chunk. Until then, GDN-2 has b in k_write_tiles.
template <Rule kRule>
struct DecodeStorage : CommonDecodeStorage<kRule> {
  SmemTile k_write_tiles[kHeadTiles];
  float decay[kMaxHeadDim];
};

// With a scalar gate, the factors are those of a Stage.
template <>
struct DecodeStorage<Rule::kGdn> : CommonDecodeStorage<Rule::kGdn> {
  alignas(8) float k_erase_scale[kChunk], k_write_scale[kChunk];
  float decay;
};

}  // namespace samebits::linattn
