// Loads a chunk's channel gates into the producer's scratch. A warp has 16 rows, and a lane has
// four channels of each.
#pragma once

#include "inputs.cuh"
#include "stage.cuh"

namespace samebits::linattn {

constexpr int kWarpRows = 16;

// The warp's rows among `from` to `to - 1`, of a tensor whose row 0 is at `start`.
struct WarpRows {
  const TokenTensor& x;
  const char* start;
  int from, to, width;

  __device__ __forceinline__ bool has(int i) const {
    const int row = kWarpRows * warp() + i;
    return row >= from && row < to && 4 * lane() < width;
  }

  __device__ __forceinline__ bool is_empty() const {
    return warp_uniform(to <= kWarpRows * warp() || from >= kWarpRows * (warp() + 1));
  }

  __device__ __forceinline__ const char* first() const {
    return start + kWarpRows * warp() * x.token_bytes + 4 * lane() * x.item_bytes;
  }
};

__device__ __forceinline__ WarpRows new_rows(const TokenTensor& x, const Chunk& chunk, int head,
                                             int width) {
  return {x, new_row(x, chunk, head, 0), chunk.cached, chunk.count, width};
}

__device__ __forceinline__ WarpRows cached_rows(const TokenTensor& x, const Chunk& chunk, int head,
                                                int width) {
  return {x, address(x, chunk.slot, 0, head), 0, chunk.cached, width};
}

template <Rule kRule>
__device__ __forceinline__ float4& own_gates(ProducerStorage<kRule>& scratch, int i) {
  return scratch.gates[kWarpRows * warp() + i][lane() ^ i % 2 * 4];
}

// Issues the copies of the raw gates, with zeros where there are none.
template <Rule kRule>
__device__ __forceinline__ void copy_gates(ProducerStorage<kRule>& scratch, const Call& call,
                                           const Cache& cache, const Chunk& chunk, int head) {
  const WarpRows incoming = new_rows(call.g, chunk, head, call.sizes.key_dim);
  const WarpRows cached = cached_rows(cache.g, chunk, head, call.sizes.key_dim);
  const char *source = incoming.first(), *old = cached.first();
  const bool wide = call.g.dtype == Dtype::kFloat32;
  if (wide && cached.is_empty()) {
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i, source += call.g.token_bytes) {
      cp_async_zfill<16>(&own_gates(scratch, i), source, incoming.has(i));
    }
    return;
  }
#pragma unroll 4
  for (int i = 0; i < kWarpRows; ++i, source += call.g.token_bytes, old += cache.g.token_bytes) {
    if (incoming.has(i) && !wide) {
      cp_async_zfill<8>(&own_gates(scratch, i), source, true);
    } else {
      cp_async_zfill<16>(&own_gates(scratch, i), cached.has(i) ? old : source,
                         cached.has(i) || incoming.has(i));
    }
  }
}

// The fused gate's parameters for a lane's channels.
struct GateParameters {
  RawScalar log_rate, bias[4];

  __device__ __forceinline__ void load(const Call& call, int head) {
    const int channel = 4 * lane(), width = call.sizes.key_dim;
    if (call.gate.kind == GateKind::kLog) return;
    log_rate = {call.gate.log_rate, head};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      bias[i] = {call.gate.bias, head * width + channel + i, channel < width};
  }
};

// After those copies, turns the new rows into float32 log decays.
template <Rule kRule>
__device__ __forceinline__ void convert_gates(ProducerStorage<kRule>& scratch,
                                              const GateParameters& parameters, const Call& call,
                                              const Chunk& chunk, int head) {
  const Gate& gate = call.gate;
  const WarpRows rows = new_rows(call.g, chunk, head, call.sizes.key_dim);
  if ((call.g.dtype == Dtype::kFloat32 && gate.kind == GateKind::kLog) || rows.is_empty()) return;
  const AccFragment bias =
      make_acc([&](int i) { return parameters.bias[i % 4].as(gate.bias.dtype); });
  const float rate = fast_exp(parameters.log_rate.as(gate.log_rate.dtype));
#pragma unroll 1
  for (int i = 0; i < kWarpRows; i += 2) {
    float4 &upper = own_gates(scratch, i), &lower = own_gates(scratch, i + 1);
    const auto bits = [](const float4& four) {
      return uint4{__float_as_uint(four.x), __float_as_uint(four.y), __float_as_uint(four.z),
                   __float_as_uint(four.w)};
    };
    const AccFragment logs =
        log_decays(gate, rate, as_floats(bits(upper), bits(lower), call.g.dtype), bias);
    const float* x = logs.x;
    if (rows.has(i)) upper = {x[0], x[1], x[2], x[3]};
    if (rows.has(i + 1)) lower = {x[4], x[5], x[6], x[7]};
  }
}

}  // namespace samebits::linattn
