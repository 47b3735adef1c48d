// Appends a call's rows past the last chunk boundary to the cache.
#pragma once

#include "inputs.cuh"

namespace samebits::linattn {

// Eight lanes take one row of one head.
template <typename T>
__device__ __forceinline__ void append_row(const Call& call, const Cache& cache, const Chunk& chunk,
                                           int row, int head, bool present) {
  const Sizes& sizes = call.sizes;
  const auto source = [&](const TokenTensor& x) { return new_row(x, chunk, head, row); };
  const auto target = [&](const TokenTensor& x) { return address(x, chunk.slot, row, head); };
  const bool has_key = present && head < sizes.key_heads;
  AccFragment key[kHeadTiles], value[kHeadTiles];
  load_row<T>(key, source(call.k), has_key ? sizes.key_dim : 0);
  load_row<T>(value, source(call.v), present ? sizes.value_dim : 0);
  const bool has_scalars = present && thread_column() == 0 && call.rule != Rule::kGdn2;
  const RawScalar beta(source(call.b), 0, call.b.dtype, has_scalars);
  const bool has_gate = has_scalars && call.rule == Rule::kGdn;
  const RawScalar gate(source(call.g), 0, call.g.dtype, has_gate);
  const float rate = gate_rate(call.gate, head), bias = parameter(call.gate.bias, head, has_gate);

  const float factor = call.normalize ? inverse_norm(key) : 1;
  if (!present) return;
  if (has_scalars)
    store_one(target(cache.b), 0, Dtype::kFloat32, beta_of(call, beta.as(call.b.dtype)));
  if (has_gate) {
    store_one(target(cache.g), 0, Dtype::kFloat32,
              log_decay(call.gate, rate, gate.as(call.g.dtype), bias));
  }
#pragma unroll
  for (int p = 0; p < kHeadTiles; ++p) {
    const int column = p * kTileWidth + thread_column();
    const auto eight = [&](const TokenTensor& x) {
      return load_eight(source(x), column, x.dtype, true);
    };
    key[p] = key[p] * factor;
    if (call.rule == Rule::kGdn2 && column < sizes.value_dim) value[p] = value[p] * eight(call.w);
    if (call.rule == Rule::kGdn || column >= sizes.key_dim) continue;
    const Array& biases = call.gate.bias;
    const AccFragment channel_bias =
        load_eight(biases.data, head * sizes.key_dim + column, biases.dtype, biases.data);
    store_eight(target(cache.g), column, Dtype::kFloat32,
                log_decays(call.gate, rate, eight(call.g), channel_bias));
    if (call.rule == Rule::kGdn2)
      store_eight(target(cache.b), column, Dtype::kFloat16, eight(call.b));
  }
  store_row<T>(key, target(cache.k), has_key ? sizes.key_dim : 0);
  store_row<T>(value, target(cache.v), sizes.value_dim);
}

// For one of the `parts` CTAs that share a sequence.
template <typename T>
__device__ __forceinline__ void append_rows(const Call& call, const Cache& cache,
                                            const Sequence& sequence, int part, int parts) {
  const Chunk chunk = sequence.chunk(sequence.whole_chunks());
  const int heads = call.sizes.heads, groups = blockDim.x / 8;
  const int rows = warp_uniform((chunk.count - chunk.cached) * heads);
  for (int first = part * groups; first < rows; first += parts * groups) {
    const int at = first + thread_index() / 8, row = chunk.cached + at / heads;
    append_row<T>(call, cache, chunk, row, at % heads, row < chunk.count);
  }
}

}  // namespace samebits::linattn
