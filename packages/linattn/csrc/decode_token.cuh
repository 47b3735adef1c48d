// Takes a decode step's token through the fused norm and gates, into its row of the open chunk in
// shared memory and in the cache.
//
// Each struct has three steps: `load` needs no row and so comes early, `store` writes shared
// memory, and `append` writes the cache, which nothing in the step waits for.
#pragma once

#include "decays.cuh"
#include "decode_storage.cuh"

namespace samebits::linattn {

__device__ __forceinline__ float fused_gate(const Call& call, RawScalar g, RawScalar log_rate,
                                            RawScalar bias) {
  const Gate& gate = call.gate;
  const float rate = fast_exp(log_rate.as(gate.log_rate.dtype));
  return log_decay(gate, rate, g.as(call.g.dtype), bias.as(gate.bias.dtype));
}

// The token's k in a warp's lanes 0 to 7, and its q in lanes 8 to 15.
template <typename T>
struct NewKeyAndQuery {
  uint4 vectors[kHeadTiles];

  __device__ __forceinline__ void load(const Call& call, const DecodeHead& work) {
    const char *k = work.token(call.k, work.key_head), *q = work.token(call.q, work.key_head);
    AccFragment values[kHeadTiles];
    load_row<T>(values, lane() < 8 ? k : q, call.sizes.key_dim);
    const float factor = call.normalize ? inverse_norm(values) : 1;
    unrolled<kHeadTiles>([&](int p) { vectors[p] = as_vector(downcast<T>(values[p] * factor)); });
  }

  template <Rule kRule>
  __device__ __forceinline__ void store(DecodeStorage<kRule>& smem, uint32_t row) const {
    if (lane() >= 16) return;
    unrolled<kHeadTiles>([&](int p) {
      (lane() < 8 ? smem.k_tiles[p].at(row, lane()) : smem.q[8 * p + lane() % 8]) = vectors[p];
    });
  }

  __device__ __forceinline__ void append(const Sizes& sizes, const Cache& cache,
                                         const DecodeHead& work, uint32_t row) const {
    if (lane() >= 8 || !work.appends_key) return;
    uint4* target = reinterpret_cast<uint4*>(address(cache.k, work.slot, row, work.key_head));
    unrolled<kHeadTiles>([&](int p) {
      if (p * kTileWidth + thread_column() < sizes.key_dim) target[8 * p + lane()] = vectors[p];
    });
  }
};

// The token's v, and its gates that have channels. A warpgroup's thread c has channel c of each.
// Its `load` only issues the loads, so that the other structs' are in flight with them.
template <typename T, Rule kRule>
struct NewChannels {
  static constexpr Dtype kType = std::is_same_v<T, __half> ? Dtype::kFloat16 : Dtype::kBFloat16;

  RawScalar v, w, g, b, log_rate, bias;
  uint16_t value, erase_gate;
  float gate;

  static __device__ __forceinline__ uint32_t channel() {
    return thread_index() % kWarpgroupThreads;
  }

  __device__ __forceinline__ void load(const Call& call, const DecodeHead& work) {
    const bool has_key = channel() < call.sizes.key_dim;
    const bool has_value = channel() < call.sizes.value_dim;
    const auto read = [&](const TokenTensor& x, Dtype dtype, bool present) {
      return RawScalar(work.token(x, work.head), channel(), dtype, present);
    };
    v = read(call.v, kType, has_value);
    if (kRule == Rule::kGdn) return;
    g = read(call.g, call.g.dtype, has_key);
    log_rate = {call.gate.log_rate, work.head};
    bias = {call.gate.bias, int(work.head * call.sizes.key_dim + channel()), has_key};
    if (kRule == Rule::kKda) return;
    w = read(call.w, call.w.dtype, has_value), b = read(call.b, call.b.dtype, has_key);
  }

  __device__ __forceinline__ void store(DecodeStorage<kRule>& smem, const Call& call,
                                        uint32_t row) {
    const auto element = [&](SmemTile* tiles) -> uint16_t& {
      uint4& vector = tiles[channel() / kTileWidth].at(row, channel() / kVector % 8);
      return reinterpret_cast<uint16_t*>(&vector)[channel() % kVector];
    };
    value = v.low;
    if constexpr (kRule == Rule::kGdn2) {
      value = pack_pair<T>(v.as(kType) * w.as(call.w.dtype), 0);
      element(smem.k_write_tiles) = erase_gate = pack_pair<__half>(b.as(call.b.dtype), 0);
    }
    element(smem.v_tiles) = value;
    if constexpr (kRule != Rule::kGdn) {
      gate = fused_gate(call, g, log_rate, bias);
      reinterpret_cast<float*>(smem.scratch.gates[row])[channel() ^ row % 2 * 16] =
          channel() < call.sizes.key_dim ? gate : 0;
    }
  }

  __device__ __forceinline__ void append(const Sizes& sizes, const Cache& cache,
                                         const DecodeHead& work, uint32_t row) const {
    if (channel() < sizes.value_dim) work.append(cache.v, row, channel(), value);
    if (kRule == Rule::kGdn || channel() >= sizes.key_dim) return;
    work.append(cache.g, row, channel(), gate);
    if (kRule == Rule::kGdn2) work.append(cache.b, row, channel(), erase_gate);
  }
};

// The token's beta and scalar gate, with the cached ones, in one warp. A lane has rows `2 lane` and
// `2 lane + 1`.
template <Rule kRule>
struct NewScalars {
  float2 cached_betas, cached_gates;  // whatever the slot holds, also past its length
  float beta, gate;

  __device__ __forceinline__ void load(const Call& call, const Cache& cache,
                                       const DecodeHead& work) {
    const auto read = [&](const TokenTensor& x, const TokenTensor& cached, float2& pair) {
      const char* first = address(cached, work.slot, 2 * lane(), work.head);
      pair = {*reinterpret_cast<const float*>(first),
              *reinterpret_cast<const float*>(first + cached.token_bytes)};
      return RawScalar(work.token(x, work.head), 0, x.dtype, true);
    };
    const RawScalar b = read(call.b, cache.b, cached_betas);
    if (kRule == Rule::kGdn) {
      const RawScalar g = read(call.g, cache.g, cached_gates);
      gate = fused_gate(call, g, {call.gate.log_rate, work.head}, {call.gate.bias, work.head});
    }
    beta = beta_of(call, b.as(call.b.dtype));
  }

  __device__ __forceinline__ void store(DecodeStorage<kRule>& smem, int row) const {
    const auto with_new = [&](const float2& cached, float value) {
      const auto at = [&](int own, float old) { return own < row ? old : own == row ? value : 0; };
      return float2{at(2 * lane(), cached.x), at(2 * lane() + 1, cached.y)};
    };
    const float2 betas = with_new(cached_betas, beta);
    store_pair(smem.scratch.beta, betas);
    if constexpr (kRule == Rule::kGdn) {
      const ScalarGateDecays decays(with_new(cached_gates, gate), kChunk);
      store_pair(smem.scratch.g_cumsum, decays.cumsum);
      store_pair(smem.k_erase_scale, decays.from_start(-1));
      store_pair(smem.k_write_scale, decays.to_end(betas));
      if (lane() == 0) smem.decay = fast_exp2(decays.total);
    }
  }

  __device__ __forceinline__ void append(const Cache& cache, const DecodeHead& work,
                                         uint32_t row) const {
    if (lane() > 0) return;
    work.append(cache.b, row, 0, beta);
    if (kRule == Rule::kGdn) work.append(cache.g, row, 0, gate);
  }
};

// For the consumer. Returns the token's row.
template <typename T, Rule kRule>
__device__ __forceinline__ int add_token(DecodeStorage<kRule>& smem, const Call& call,
                                         const Cache& cache, const DecodeHead& work) {
  const int warp_id = warp_uniform(warp());
  const bool has_scalars = kRule != Rule::kGdn2 && warp_id == 0, has_key = warp_id == 1;
  NewChannels<T, kRule> channels;
  NewScalars<kRule> scalars;
  NewKeyAndQuery<T> key_and_query;
  channels.load(call, work);
  if (has_scalars) scalars.load(call, cache, work);
  if (has_key) key_and_query.load(call, work);
  if (warp_id > 1) {  // the producer writes only the inverse's lower blocks
#pragma unroll
    for (int at = 0; at < kChunk * 8; at += 64) smem.inverse.vectors[at + thread_index() % 64] = {};
  }
  work.mark(8);

  named_barrier_sync<kDecodeThreads>(kRowKnown);
  const int row = warp_uniform(smem.row);
  channels.store(smem, call, row);
  if (has_scalars) scalars.store(smem, row);
  if (has_key) key_and_query.store(smem, row);
  fence_proxy_async();
  named_barrier_arrive<kDecodeThreads>(kTokenStored);
  work.mark(9);

  channels.append(call.sizes, cache, work, row);
  if (has_scalars) scalars.append(cache, work, row);
  if (has_key) key_and_query.append(call.sizes, cache, work, row);
  return row;
}

}  // namespace samebits::linattn
