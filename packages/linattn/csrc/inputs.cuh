// Loads inputs of any float type, and applies the fused norm, gate and beta. Every kernel uses
// these functions, so a row has the same bits in the cache as in training.
#pragma once

#include "samebits/sm90/fast_math.cuh"
#include "sequences.cuh"

namespace samebits::linattn {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kNormEpsilon = 1e-6f;
constexpr float kGateFloor = -128.0f;  // its exponential is 0, so any lower gate means the same

__device__ __forceinline__ float2 unpack_pair(uint32_t pair, Dtype dtype) {
  return dtype == Dtype::kFloat16 ? unpack_pair<__half>(pair) : unpack_pair<__nv_bfloat16>(pair);
}

__device__ __forceinline__ Fragment downcast(const AccFragment& values, Dtype dtype) {
  return dtype == Dtype::kFloat16 ? downcast<__half>(values) : downcast<__nv_bfloat16>(values);
}

// One value of any float type, or 0 if absent. The load is kept apart from the conversion and has
// no branch, so that many can be in flight.
struct RawScalar {
  uint16_t low = 0, high = 0;

  RawScalar() = default;
  __device__ __forceinline__ RawScalar(const void* row, int at, Dtype dtype, bool present) {
    const bool wide = dtype == Dtype::kFloat32;
    const uint16_t* halves = static_cast<const uint16_t*>(row) + (at << wide);
    if (present) low = halves[0];
    if (present && wide) high = halves[1];
  }

  __device__ __forceinline__ RawScalar(const Array& values, int at, bool present = true)
      : RawScalar(values.data, at, values.dtype, present && values.data) {}

  __device__ __forceinline__ float as(Dtype dtype) const {
    // Selects, since branches here would be most of the code that converts a chunk's gates.
    const uint32_t bits = __byte_perm(low, high, dtype == Dtype::kFloat32 ? 0x5410 : 0x1032);
    const float half = unpack_pair<__half>(low).x;
    return dtype == Dtype::kFloat16 ? half : __uint_as_float(bits);
  }
};

__device__ __forceinline__ float4 as_floats(const uint2& bits, Dtype dtype) {
  const float2 low = unpack_pair(bits.x, dtype), high = unpack_pair(bits.y, dtype);
  return {low.x, low.y, high.x, high.y};
}

__device__ __forceinline__ float4 load_four(const void* row, int at, Dtype dtype, bool present) {
  if (!present) return {};
  if (dtype == Dtype::kFloat32) return static_cast<const float4*>(row)[at / 4];
  return as_floats(static_cast<const uint2*>(row)[at / 4], dtype);
}

__device__ __forceinline__ AccFragment concat(const float4& low, const float4& high) {
  return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
}

// Eight values from two vectors. Four 16-bit values fill the first half of theirs.
__device__ __forceinline__ AccFragment as_floats(const uint4& first, const uint4& second,
                                                 Dtype dtype) {
  const Fragment narrow{first.x, first.y, second.x, second.y};
  if (dtype == Dtype::kFloat16) return upcast<__half>(narrow);
  if (dtype == Dtype::kBFloat16) return upcast<__nv_bfloat16>(narrow);
  const uint32_t wide[8] = {first.x,  first.y,  first.z,  first.w,
                            second.x, second.y, second.z, second.w};
  return make_acc([&](int i) { return __uint_as_float(wide[i]); });
}

// Eight values of a row.
__device__ __forceinline__ AccFragment load_eight(const void* row, int at, Dtype dtype,
                                                  bool present) {
  return concat(load_four(row, at, dtype, present), load_four(row, at + 4, dtype, present));
}

__device__ __forceinline__ void store_one(void* row, int64_t at, Dtype dtype, float value) {
  const uint32_t half = pack_pair<__half>(value, 0), bfloat = pack_pair<__nv_bfloat16>(value, 0);
  if (dtype == Dtype::kFloat32) {
    static_cast<float*>(row)[at] = value;
  } else {
    static_cast<uint16_t*>(row)[at] = dtype == Dtype::kFloat16 ? half : bfloat;
  }
}

__device__ __forceinline__ void store_eight(char* row, int at, Dtype dtype,
                                            const AccFragment& values) {
  const float* x = values.x;
  if (dtype == Dtype::kFloat32) {
    float4* fours = reinterpret_cast<float4*>(row) + at / 4;
    fours[0] = {x[0], x[1], x[2], x[3]}, fours[1] = {x[4], x[5], x[6], x[7]};
  } else {
    reinterpret_cast<uint4*>(row)[at / 8] = as_vector(downcast(values, dtype));
  }
}

__device__ __forceinline__ float parameter(const Array& values, int at, bool present = true) {
  return RawScalar(values, at, present).as(values.dtype);
}

__device__ __forceinline__ float fast_exp(float x) { return fast_exp2(x * kLog2E); }
__device__ __forceinline__ float sigmoid(float x) { return fast_reciprocal(1 + fast_exp(-x)); }

// log(1 + y) is 2 atanh(y / (2 + y)), whose series keeps the precision of a tiny y.
__device__ __forceinline__ float softplus(float x) {
  const float y = fast_exp(-fabsf(x)), s = y * fast_reciprocal(2 + y);
  float series = 2.0f / 11;
#pragma unroll
  for (int term = 4; term >= 0; --term) series = fmaf(series, s * s, 2.0f / (2 * term + 1));
  return fmaf(s, series, fmaxf(x, 0));
}

__device__ __forceinline__ float gate_rate(const Gate& gate, int head) {
  return fast_exp(parameter(gate.log_rate, head));
}

__device__ __forceinline__ float log_decay(const Gate& gate, float rate, float raw, float bias) {
  if (gate.kind == GateKind::kSoftplus) return -rate * softplus(raw + bias);
  if (gate.kind == GateKind::kSigmoid) return gate.lower_bound * sigmoid(rate * (raw + bias));
  return raw;
}

// The same for eight values, with one branch on the gate's kind.
__device__ __forceinline__ AccFragment log_decays(const Gate& gate, float rate,
                                                  const AccFragment& raw, const AccFragment& bias) {
  const auto of_kind = [&](GateKind kind) {
    const Gate known{kind, gate.lower_bound};
    return make_acc([&](int i) { return log_decay(known, rate, raw.x[i], bias.x[i]); });
  };
  if (gate.kind == GateKind::kSoftplus) return of_kind(GateKind::kSoftplus);
  if (gate.kind == GateKind::kSigmoid) return of_kind(GateKind::kSigmoid);
  return raw;
}

__device__ __forceinline__ float beta_of(const Call& call, float raw) {
  return call.beta_range == 0 ? raw : call.beta_range * sigmoid(raw);
}

// In the functions below, eight lanes share a row, and each has one vector of every 64 columns.
template <typename T>
__device__ __forceinline__ void load_row(AccFragment (&values)[kHeadTiles], const char* row,
                                         int width) {
#pragma unroll
  for (int p = 0; p < kHeadTiles; ++p) {
    const int column = p * kTileWidth + thread_column();
    values[p] =
        upcast<T>(column < width ? *reinterpret_cast<const uint4*>(row + 2 * column) : uint4{});
  }
}

template <typename T>
__device__ __forceinline__ void store_row(const AccFragment (&values)[kHeadTiles], char* row,
                                          int width) {
#pragma unroll
  for (int p = 0; p < kHeadTiles; ++p) {
    const int column = p * kTileWidth + thread_column();
    if (column < width)
      *reinterpret_cast<uint4*>(row + 2 * column) = as_vector(downcast<T>(values[p]));
  }
}

__device__ __forceinline__ float row_dot(const AccFragment (&a)[kHeadTiles],
                                         const AccFragment (&b)[kHeadTiles]) {
  float sums[kHeadTiles] = {};
#pragma unroll
  for (int i = 0; i < 8 * kHeadTiles; ++i) {
    sums[i / 8] = fmaf(a[i / 8].x[i % 8], b[i / 8].x[i % 8], sums[i / 8]);
  }
  return warp_pairwise_sum<8>(sums[0] + sums[1]);
}

__device__ __forceinline__ float inverse_norm(const AccFragment (&row)[kHeadTiles]) {
  return fast_rsqrt(row_dot(row, row) + kNormEpsilon);
}

// The L2 norm, in place, on kRows of the thread's rows. Rows below `cached` are normalised already.
// The loads all come first, so that the rows' shuffles overlap.
template <typename T, int kRows>
__device__ __forceinline__ void normalize_thread_rows(SmemTile* tiles, int first, int cached) {
  uint4 vectors[kRows][kHeadTiles];
  float factors[kRows];
#pragma unroll
  for (int at = 0; at < kRows * kHeadTiles; ++at) {
    const int i = at / kHeadTiles, p = at % kHeadTiles;
    vectors[i][p] = thread_vector(tiles[p], first + i);
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const float inverse = inverse_norm({upcast<T>(vectors[i][0]), upcast<T>(vectors[i][1])});
    factors[i] = cached > 0 && thread_row(first + i) < cached ? 1 : inverse;
  }
#pragma unroll
  for (int at = 0; at < kRows * kHeadTiles; ++at) {
    const int i = at / kHeadTiles, p = at % kHeadTiles;
    thread_vector(tiles[p], first + i) =
        as_vector(downcast<T>(upcast<T>(vectors[i][p]) * factors[i]));
  }
}

// The same for a chunk's new rows, on the vectors that this thread copied.
template <typename T>
__device__ __forceinline__ void normalize_rows(SmemTile* tiles, const Chunk& chunk) {
  const int cached = warp_uniform(chunk.cached), count = warp_uniform(chunk.count);
#pragma unroll 1
  for (int first = cached / 32 * 2; 16 * first < count; first += 2)
    normalize_thread_rows<T, 2>(tiles, first, cached);
}

// A chunk's beta, and its scalar gate. One warp loads them, with rows `2 lane` and `2 lane + 1` in
// each lane, well before it needs their values. Rows past the end are 0.
template <Rule kRule>
struct RowScalars {
  RawScalar g[2], b[2], log_rate, bias;

  __device__ __forceinline__ void load(const Call& call, const Cache& cache, const Chunk& chunk,
                                       int head) {
    const int row = 2 * lane();
    const auto load_both = [&](RawScalar(&raw)[2], const TokenTensor& x,
                               const TokenTensor& cached) {
      const char* incoming = new_row(x, chunk, head, row);
#pragma unroll
      for (int e = 0; e < 2; ++e)
        raw[e] = {incoming + e * x.token_bytes, 0, x.dtype, chunk.is_new(row + e)};
      if (chunk.cached == 0) return;
      const char* old = address(cached, chunk.slot, row, head);
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        if (row + e < chunk.cached)
          raw[e] = {old + e * cached.token_bytes, 0, Dtype::kFloat32, true};
      }
    };
    load_both(b, call.b, cache.b);
    if (kRule == Rule::kGdn) load_both(g, call.g, cache.g);
    if (kRule == Rule::kGdn) log_rate = {call.gate.log_rate, head}, bias = {call.gate.bias, head};
  }

  __device__ __forceinline__ float2 gates(const Call& call, const Chunk& chunk) const {
    const Gate& gate = call.gate;
    const float rate = fast_exp(log_rate.as(gate.log_rate.dtype)), shift = bias.as(gate.bias.dtype);
    return values(g, call.g, chunk, [&](float raw) { return log_decay(gate, rate, raw, shift); });
  }

  __device__ __forceinline__ float2 betas(const Call& call, const Chunk& chunk) const {
    return values(b, call.b, chunk, [&](float raw) { return beta_of(call, raw); });
  }

  __device__ __forceinline__ float2 beta_slopes(const Call& call, const Chunk& chunk) const {
    return values(b, call.b, chunk, [&](float raw) {
      return call.beta_range == 0 ? 1 : beta_of(call, raw) * sigmoid(-raw);
    });
  }

 private:
  template <typename Activate>
  static __device__ __forceinline__ float2 values(const RawScalar (&raw)[2], const TokenTensor& x,
                                                  const Chunk& chunk, Activate activate) {
    const auto value = [&](int e) {
      const float incoming = activate(raw[e].as(x.dtype));
      return chunk.is_new(2 * lane() + e) ? incoming : raw[e].as(Dtype::kFloat32);
    };
    return {value(0), value(1)};
  }
};

__device__ __forceinline__ float2 load_pair(const float* rows) {
  return reinterpret_cast<const float2*>(rows)[lane()];
}

__device__ __forceinline__ void store_pair(float* rows, const float2& pair) {
  reinterpret_cast<float2*>(rows)[lane()] = pair;
}

}  // namespace samebits::linattn
