// Brings a chunk's g into shared memory, where it has one value a channel.
// A warp has 16 rows, and a lane has four channels of each.
#pragma once

#include "features.cuh"
#include "stage.cuh"

namespace samebits::linattn {

constexpr int kWarpRows = 16;

// The warp's rows among `from` to `to - 1`, of a tensor whose row 0 is at `start`.
struct WarpRows {
  const Tokens& x;
  const char* start;
  int from, to, width;

  __device__ __forceinline__ bool has(int i) const {
    const int row = kWarpRows * warp() + i;
    return row >= from && row < to && 4 * lane() < width;
  }

  __device__ __forceinline__ bool is_empty() const {
    return uniform(to <= kWarpRows * warp() || from >= kWarpRows * (warp() + 1));
  }

  __device__ __forceinline__ const char* first() const {
    return start + kWarpRows * warp() * x.token_bytes + 4 * lane() * x.item_bytes;
  }
};

__device__ __forceinline__ WarpRows new_rows(const Tokens& x, const Chunk& chunk, int head,
                                             int width) {
  return {x, new_row(x, chunk, head, 0), chunk.held, chunk.count, width};
}

__device__ __forceinline__ WarpRows held_rows(const Tokens& x, const Chunk& chunk, int head,
                                              int width) {
  return {x, address(x, chunk.slot, 0, head), 0, chunk.held, width};
}

template <Rule kRule>
__device__ __forceinline__ float4& own_gates(Workspace<kRule>& work, int i) {
  return work.gates[kWarpRows * warp() + i][lane() ^ i % 2 * 4];
}

// Starts to copy the gates as they are, and zeros where there are none.
template <Rule kRule>
__device__ __forceinline__ void copy_gates(Workspace<kRule>& work, const Call& call,
                                           const Cache& cache, const Chunk& chunk, int head) {
  const WarpRows fresh = new_rows(call.g, chunk, head, call.sizes.key_dim);
  const WarpRows held = held_rows(cache.g, chunk, head, call.sizes.key_dim);
  const char *source = fresh.first(), *old = held.first();
  const bool wide = call.g.dtype == Dtype::kFloat32;
  if (wide && held.is_empty()) {
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i, source += call.g.token_bytes) {
      copy_async(&own_gates(work, i), source, fresh.has(i));
    }
    return;
  }
#pragma unroll 4
  for (int i = 0; i < kWarpRows; ++i, source += call.g.token_bytes, old += cache.g.token_bytes) {
    if (fresh.has(i) && !wide) {
      copy_half_async(&own_gates(work, i), source, true);
    } else {
      copy_async(&own_gates(work, i), held.has(i) ? old : source, held.has(i) || fresh.has(i));
    }
  }
}

// The fused gate's parameters for a lane's channels.
struct GateParameters {
  Scalar log_rate, bias[4];

  __device__ __forceinline__ void load(const Call& call, int head) {
    const int channel = 4 * lane(), width = call.sizes.key_dim;
    if (call.gate.kind == GateKind::kLog) return;
    log_rate = {call.gate.log_rate, head};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      bias[i] = {call.gate.bias, head * width + channel + i, channel < width};
  }
};

// Once those copies are done, turns the new rows into float32 logarithms.
template <Rule kRule>
__device__ __forceinline__ void convert_gates(Workspace<kRule>& work,
                                              const GateParameters& parameters, const Call& call,
                                              const Chunk& chunk, int head) {
  const Gate& gate = call.gate;
  const WarpRows rows = new_rows(call.g, chunk, head, call.sizes.key_dim);
  if ((call.g.dtype == Dtype::kFloat32 && gate.kind == GateKind::kLog) || rows.is_empty()) return;
  const Block bias = block_of([&](int i) { return parameters.bias[i % 4].as(gate.bias.dtype); });
  const float rate = fast_exp(parameters.log_rate.as(gate.log_rate.dtype));
#pragma unroll 1
  for (int i = 0; i < kWarpRows; i += 2) {
    float4 &upper = own_gates(work, i), &lower = own_gates(work, i + 1);
    const auto bits = [](const float4& four) {
      return uint4{__float_as_uint(four.x), __float_as_uint(four.y), __float_as_uint(four.z),
                   __float_as_uint(four.w)};
    };
    const Block logs =
        log_decays(gate, rate, as_floats(bits(upper), bits(lower), call.g.dtype), bias);
    const float* x = logs.x;
    if (rows.has(i)) upper = {x[0], x[1], x[2], x[3]};
    if (rows.has(i + 1)) lower = {x[4], x[5], x[6], x[7]};
  }
}

}  // namespace samebits::linattn
