// Keeps a cached call's new rows past the last chunk boundary, and counts its tokens.
#pragma once

#include "features.cuh"

namespace samebits::linattn {

// Eight lanes take one row of one head.
template <typename T>
__device__ __forceinline__ void hold_row(const Call& call, const Cache& cache, const Chunk& chunk,
                                         int row, int head, bool present) {
  const Sizes& sizes = call.sizes;
  const auto source = [&](const Tokens& x) { return new_row(x, chunk, head, row); };
  const auto target = [&](const Tokens& x) { return address(x, chunk.slot, row, head); };
  const bool has_key = present && head < sizes.key_heads;
  Block key[kPanels], value[kPanels];
  load_row<T>(key, source(call.k), has_key ? sizes.key_dim : 0);
  load_row<T>(value, source(call.v), present ? sizes.value_dim : 0);
  const bool has_scalars = present && own_column() == 0 && call.rule != Rule::kGdn2;
  const Scalar beta(source(call.b), 0, call.b.dtype, has_scalars);
  const bool has_gate = has_scalars && call.rule == Rule::kGdn;
  const Scalar gate(source(call.g), 0, call.g.dtype, has_gate);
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
  for (int p = 0; p < kPanels; ++p) {
    const int column = p * kPanelWidth + own_column();
    const auto eight = [&](const Tokens& x) {
      return load_eight(source(x), column, x.dtype, true);
    };
    key[p] = key[p] * factor;
    if (call.rule == Rule::kGdn2 && column < sizes.value_dim) value[p] = value[p] * eight(call.w);
    if (call.rule == Rule::kGdn || column >= sizes.key_dim) continue;
    const Array& biases = call.gate.bias;
    const Block channel_bias =
        load_eight(biases.data, head * sizes.key_dim + column, biases.dtype, biases.data);
    store_eight(target(cache.g), column, Dtype::kFloat32,
                log_decays(call.gate, rate, eight(call.g), channel_bias));
    if (call.rule == Rule::kGdn2)
      store_eight(target(cache.b), column, Dtype::kFloat16, eight(call.b));
  }
  store_row<T>(key, target(cache.k), has_key ? sizes.key_dim : 0);
  store_row<T>(value, target(cache.v), sizes.value_dim);
}

// One of the `parts` blocks that share a sequence.
template <typename T>
__device__ __forceinline__ void hold_rows(const Call& call, const Cache& cache,
                                          const Sequence& sequence, int part, int parts) {
  const Chunk chunk = sequence.chunk(sequence.whole_chunks());
  const int heads = call.sizes.heads, groups = blockDim.x / 8;
  const int rows = uniform((chunk.count - chunk.held) * heads);
  for (int first = part * groups; first < rows; first += parts * groups) {
    const int at = first + thread() / 8, row = chunk.held + at / heads;
    hold_row<T>(call, cache, chunk, row, at % heads, row < chunk.count);
  }
}

// Each of the `readers` of a slot's length says that it has read it, and the last adds the token.
// They count in the length's high bits, which `sequence_of` ignores.
__device__ __forceinline__ void count_token(const Cache& cache, int slot, uint32_t readers) {
  constexpr int kShift = 40;
  auto* length = reinterpret_cast<unsigned long long*>(length_of(cache, slot));
  const uint32_t earlier = atomicAdd(length, 1ull << kShift) >> kShift;
  if ((earlier + 1) % readers == 0) atomicAdd(length, 1 - (uint64_t{readers} << kShift));
}

// A block of a scan that holds: see `scan_holds`.
template <typename T>
__device__ __forceinline__ void hold_token(const Call& call, const Cache& cache, int number,
                                           uint32_t readers) {
  const Sequence sequence = sequence_of(call, cache, number);
  if (sequence.slot < 0) return;
  hold_rows<T>(call, cache, sequence, 0, 1);
  __syncthreads();
  if (thread() == 0) count_token(cache, sequence.slot, readers);
}

}  // namespace samebits::linattn
