// Brings a chunk's inputs with one value a channel into shared memory: g, and GDN-2's b and w.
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
  int from, to, left, width;

  __device__ __forceinline__ bool has(int i) const {
    const int row = kWarpRows * warp() + i;
    return row >= from && row < to && left + 4 * lane() < width;
  }

  __device__ __forceinline__ bool is_empty() const {
    return uniform(to <= kWarpRows * warp() || from >= kWarpRows * (warp() + 1));
  }

  __device__ __forceinline__ const char* first() const {
    return start + kWarpRows * warp() * x.token_bytes + (left + 4 * lane()) * x.item_bytes;
  }
};

// Twice four values, each at the start of its 16 bytes.
__device__ __forceinline__ Block as_floats(const uint4& first, const uint4& second, Dtype dtype) {
  const Fragment narrow{first.x, first.y, second.x, second.y};
  if (dtype == Dtype::kFloat16) return widened<__half>(narrow);
  if (dtype == Dtype::kBFloat16) return widened<__nv_bfloat16>(narrow);
  const uint32_t wide[8] = {first.x,  first.y,  first.z,  first.w,
                            second.x, second.y, second.z, second.w};
  return block_of([&](int i) { return __uint_as_float(wide[i]); });
}

// Such rows as loaded, all in flight at once.
struct LoadedRows {
  uint4 bits[kWarpRows];

  __device__ __forceinline__ void load(const WarpRows& rows) {
    const char* source = rows.first();
    if (rows.x.dtype == Dtype::kFloat32) {
#pragma unroll
      for (int i = 0; i < kWarpRows; ++i, source += rows.x.token_bytes) {
        bits[i] = rows.has(i) ? *reinterpret_cast<const uint4*>(source) : uint4{};
      }
    } else {
#pragma unroll
      for (int i = 0; i < kWarpRows; ++i, source += rows.x.token_bytes) {
        const uint2 narrow = rows.has(i) ? *reinterpret_cast<const uint2*>(source) : uint2{};
        bits[i] = {narrow.x, narrow.y, 0, 0};
      }
    }
  }
};

__device__ __forceinline__ WarpRows new_rows(const Tokens& x, const Chunk& chunk, int head,
                                             int left, int width) {
  return {x, new_row(x, chunk, head, 0), chunk.held, chunk.count, left, width};
}

__device__ __forceinline__ WarpRows held_rows(const Tokens& x, const Chunk& chunk, int head,
                                              int width) {
  return {x, address(x, chunk.slot, 0, head), 0, chunk.held, 0, width};
}

// This lane's four channels of the warp's row i.
__device__ __forceinline__ uint2& own_four(Panel* panels, int i) {
  char* rows = reinterpret_cast<char*>(panels + lane() / 16) + kWarpRows * warp() * 128;
  return *reinterpret_cast<uint2*>(rows + i * 128 + (lane() % 16 * 8 ^ i % 8 * 16));
}

template <Rule kRule>
__device__ __forceinline__ float4& own_gates(Workspace<kRule>& work, int i) {
  return work.gates[kWarpRows * warp() + i][lane() ^ i % 2 * 4];
}

// Starts to copy the gates as they are, and zeros where there are none.
template <Rule kRule>
__device__ __forceinline__ void copy_gates(Workspace<kRule>& work, const Call& call,
                                           const Cache& cache, const Chunk& chunk, int head) {
  const WarpRows fresh = new_rows(call.g, chunk, head, 0, call.sizes.key_dim);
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
  const WarpRows rows = new_rows(call.g, chunk, head, 0, call.sizes.key_dim);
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

// Starts to put GDN-2's b into `panels`, with zeros where there is none. Held rows are float16.
__device__ __forceinline__ void copy_erase_gates(Panel* panels, const Call& call,
                                                 const Cache& cache, const Chunk& chunk, int head) {
  const WarpRows fresh = new_rows(call.b, chunk, head, 0, call.sizes.key_dim);
  const WarpRows held = held_rows(cache.b, chunk, head, call.sizes.key_dim);
  const char *source = fresh.first(), *old = held.first();
  const bool wide = call.b.dtype == Dtype::kFloat32;
#pragma unroll 8
  for (int i = 0; i < kWarpRows; ++i, source += call.b.token_bytes, old += cache.b.token_bytes) {
    copy_half_async(&own_four(panels, i), held.has(i) ? old : source,
                    held.has(i) || (fresh.has(i) && !wide));
  }
}

// Once those copies are done, makes the new rows float16 too.
__device__ __forceinline__ void convert_erase_gates(Panel* panels, const Call& call,
                                                    const Chunk& chunk, int head) {
  const WarpRows rows = new_rows(call.b, chunk, head, 0, call.sizes.key_dim);
  if (call.b.dtype == Dtype::kFloat16 || rows.is_empty()) return;
  if (call.b.dtype == Dtype::kBFloat16) {
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) {
      uint2& own = own_four(panels, i);
      const float4 x = as_floats(own, Dtype::kBFloat16);
      if (rows.has(i)) own = {pack<__half>(x.x, x.y), pack<__half>(x.z, x.w)};
    }
    return;
  }
  const char* source = rows.first();
#pragma unroll 8
  for (int i = 0; i < kWarpRows; ++i, source += call.b.token_bytes) {
    const float4 x = load_four(source, 0, Dtype::kFloat32, rows.has(i));
    if (rows.has(i)) own_four(panels, i) = {pack<__half>(x.x, x.y), pack<__half>(x.z, x.w)};
  }
}

// Multiplies these rows of v by GDN-2's w.
template <typename T>
__device__ __forceinline__ void gate_values(Panel* values, const WarpRows& rows,
                                            const LoadedRows& loaded) {
#pragma unroll
  for (int i = 0; i < kWarpRows; i += 2) {
    const Block w = as_floats(loaded.bits[i], loaded.bits[i + 1], rows.x.dtype);
    uint2 &upper = own_four(values, i), &lower = own_four(values, i + 1);
    const Fragment f = rounded<T>(widened<T>(Fragment{upper.x, upper.y, lower.x, lower.y}) * w);
    if (rows.has(i)) upper = {f.x[0], f.x[1]};
    if (rows.has(i + 1)) lower = {f.x[2], f.x[3]};
  }
}

}  // namespace samebits::linattn
