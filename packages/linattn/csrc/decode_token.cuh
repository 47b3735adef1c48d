// Takes a decode step's token through the fused norm and gates, into its row of the open chunk in
// shared memory and in the cache.
//
// In each struct, `load` only issues the loads, so that they are in flight with the cached rows.
#pragma once

#include "decays.cuh"
#include "decode_storage.cuh"

namespace samebits::linattn {

// One gate of the token, with the fused gate's parameters for it.
struct RawGate {
  RawScalar value, log_rate, bias;

  __device__ __forceinline__ void load(const Call& call, const DecodeHead& work, int channel,
                                       int channels) {
    value = {work.token(call.g, work.head), channel, call.g.dtype, channel < channels};
    log_rate = {call.gate.log_rate, work.head};
    bias = {call.gate.bias, work.head * channels + channel, channel < channels};
  }

  __device__ __forceinline__ float as_log_decay(const Call& call) const {
    const Gate& gate = call.gate;
    const float rate = fast_exp(log_rate.as(gate.log_rate.dtype));
    return log_decay(gate, rate, value.as(call.g.dtype), bias.as(gate.bias.dtype));
  }
};

// The token's k in a warp's lanes 0 to 7, and its q in lanes 8 to 15.
template <typename T>
struct NewKeyAndQuery {
  uint4 vectors[kHeadTiles];

  __device__ __forceinline__ void load(const Call& call, const DecodeHead& work) {
    const char *k = work.token(call.k, work.key_head), *q = work.token(call.q, work.key_head);
    const uint4* source = reinterpret_cast<const uint4*>(lane() < 8 ? k : q) + lane() % 8;
    unrolled<kHeadTiles>([&](int p) {
      vectors[p] = {};
      if (p * kTileWidth + thread_column() < call.sizes.key_dim) vectors[p] = source[8 * p];
    });
  }

  __device__ __forceinline__ void store(CommonDecodeStorage& smem, const Call& call,
                                        const Cache& cache, const DecodeHead& work) const {
    const AccFragment values[kHeadTiles] = {upcast<T>(vectors[0]), upcast<T>(vectors[1])};
    const float factor = call.normalize ? inverse_norm(values) : 1;
    const AccFragment normalized[kHeadTiles] = {values[0] * factor, values[1] * factor};
    uint4* q = reinterpret_cast<uint4*>(smem.q) + lane() % 8;
    unrolled<kHeadTiles>([&](int p) {
      uint4* target = lane() < 8 ? &smem.k_tiles[p].at(work.row, lane()) : q + 8 * p;
      if (lane() < 16) *target = as_vector(downcast<T>(normalized[p]));
    });
    store_row<T>(normalized, address(cache.k, work.slot, work.row, work.key_head),
                 lane() < 8 && work.appends_key ? call.sizes.key_dim : 0);
  }
};

// The token's v, and its gates that have channels. Thread c has channel c of each.
template <typename T, Rule kRule>
struct NewChannels {
  static constexpr Dtype kType = std::is_same_v<T, __half> ? Dtype::kFloat16 : Dtype::kBFloat16;

  RawScalar v, w, b;
  RawGate g;

  __device__ __forceinline__ void load(const Call& call, const DecodeHead& work) {
    const Sizes& sizes = call.sizes;
    const auto read = [&](const TokenTensor& x, Dtype dtype, int width) {
      return RawScalar(work.token(x, work.head), thread_index(), dtype, thread_index() < width);
    };
    v = read(call.v, kType, sizes.value_dim);
    if (kRule != Rule::kGdn) g.load(call, work, thread_index(), sizes.key_dim);
    if (kRule != Rule::kGdn2) return;
    w = read(call.w, call.w.dtype, sizes.value_dim), b = read(call.b, call.b.dtype, sizes.key_dim);
  }

  __device__ __forceinline__ void store(DecodeStorage<kRule>& smem, const Call& call,
                                        const Cache& cache, const DecodeHead& work) const {
    const Sizes& sizes = call.sizes;
    const uint32_t channel = thread_index(), row = work.row;
    const auto put = [&](SmemTile* tiles, const TokenTensor& cached, int width, uint16_t bits) {
      uint4& vector = tiles[channel / kTileWidth].at(row, channel / kVector % 8);
      reinterpret_cast<uint16_t*>(&vector)[channel % kVector] = bits;
      if (channel < width) work.append(cached, channel, bits);
    };
    uint16_t value = v.low;
    if constexpr (kRule == Rule::kGdn2) {
      value = pack_pair<T>(v.as(kType) * w.as(call.w.dtype), 0);
      put(smem.block_keys, cache.b, sizes.key_dim, pack_pair<__half>(b.as(call.b.dtype), 0));
    }
    put(smem.v_tiles, cache.v, sizes.value_dim, value);
    if constexpr (kRule != Rule::kGdn) {
      const float gate = channel < sizes.key_dim ? g.as_log_decay(call) : 0;
      reinterpret_cast<float*>(smem.gates[row])[channel ^ row % 2 * 16] = gate;
      if (channel < sizes.key_dim) work.append(cache.g, channel, gate);
    }
  }
};

// The token's beta and scalar gate, with the cached ones, in one warp. A lane has rows `2 lane` and
// `2 lane + 1`, and zeros after the token's.
template <Rule kRule>
struct NewScalars {
  float2 cached_betas, cached_gates;
  RawScalar b;
  RawGate g;

  __device__ __forceinline__ void load(const Call& call, const Cache& cache,
                                       const DecodeHead& work) {
    const auto read = [&](const TokenTensor& cached) {
      const char* first = address(cached, work.slot, 2 * lane(), work.head);
      float2 pair{};
      if (2 * lane() < work.row) pair.x = *reinterpret_cast<const float*>(first);
      if (2 * lane() + 1 < work.row)
        pair.y = *reinterpret_cast<const float*>(first + cached.token_bytes);
      return pair;
    };
    cached_betas = read(cache.b), b = {work.token(call.b, work.head), 0, call.b.dtype, true};
    if (kRule == Rule::kGdn) cached_gates = read(cache.g), g.load(call, work, 0, 1);
  }

  __device__ __forceinline__ void store(DecodeStorage<kRule>& smem, const Call& call,
                                        const Cache& cache, const DecodeHead& work) const {
    const auto append = [&](const TokenTensor& cached, const float2& old, float value) {
      if (lane() == 0) work.append(cached, 0, value);
      return float2{2 * lane() == work.row ? value : old.x,
                    2 * lane() + 1 == work.row ? value : old.y};
    };
    const float2 betas = append(cache.b, cached_betas, beta_of(call, b.as(call.b.dtype)));
    store_pair(smem.scratch.beta, betas);
    if constexpr (kRule == Rule::kGdn) {
      const ScalarGateDecays decays(append(cache.g, cached_gates, g.as_log_decay(call)), kChunk);
      store_pair(smem.scratch.g_cumsum, decays.cumsum);
      store_pair(smem.k_erase_scale, decays.from_start(-1));
      store_pair(smem.k_write_scale, decays.to_end(betas));
      if (lane() == 0) smem.decay = fast_exp2(decays.total);
    }
  }
};

// For the producer. Two of its warps have a part of their own.
template <typename T, Rule kRule>
struct NewToken {
  const int warp_id = warp_uniform(warp());
  const bool has_scalars = kRule != Rule::kGdn2 && warp_id == 3, has_key = warp_id == 2;
  NewChannels<T, kRule> channels;
  NewScalars<kRule> scalars;
  NewKeyAndQuery<T> key_and_query;

  __device__ __forceinline__ void load(const Call& call, const Cache& cache,
                                       const DecodeHead& work) {
    channels.load(call, work);
    scalars = {}, key_and_query = {};
    if (has_scalars) scalars.load(call, cache, work);
    if (has_key) key_and_query.load(call, work);
  }

  __device__ __forceinline__ void store(DecodeStorage<kRule>& smem, const Call& call,
                                        const Cache& cache, const DecodeHead& work) const {
    channels.store(smem, call, cache, work);
    if (has_scalars) scalars.store(smem, call, cache, work);
    if (has_key) key_and_query.store(smem, call, cache, work);
  }
};

}  // namespace samebits::linattn
