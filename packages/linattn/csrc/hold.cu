// After a cached scan: keeps each sequence's new rows past its last chunk boundary, and counts its
// tokens. Eight lanes take one row of one head.
#include <algorithm>

#include "dispatch.cuh"
#include "features.cuh"

namespace samebits::linattn {
namespace {

constexpr int kThreads = 256, kGroups = kThreads / 8;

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

// `parts` blocks share a sequence. All of them need its old length, so a lone block may then count
// its tokens, and several leave that to a launch of no parts.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    hold_kernel(const __grid_constant__ Call call, const __grid_constant__ Cache cache, int parts) {
  const int sequences = call.sizes.sequences, heads = call.sizes.heads;
  const Sequence sequence = sequence_of(call, cache, blockIdx.x % sequences);
  if (sequence.slot < 0) return;
  const Chunk chunk = sequence.chunk(sequence.whole_chunks());
  const int rows = parts ? uniform((chunk.count - chunk.held) * heads) : 0;
  for (int first = blockIdx.x / sequences * kGroups; first < rows; first += parts * kGroups) {
    const int at = first + thread() / 8, row = chunk.held + at / heads;
    hold_row<T>(call, cache, chunk, row, at % heads, row < chunk.count);
  }
  __syncthreads();
  if (parts <= 1 && thread() == 0) cache.lengths[sequence.slot] += sequence.length;
}

}  // namespace

void hold_open_chunks(const Call& call, const Cache& cache, Stream stream) {
  const Sizes& sizes = call.sizes;
  if (sizes.sequences == 0 || sizes.tokens == 0) return;
  const int64_t tokens = ceil_div(int64_t{sizes.batch} * sizes.tokens, sizes.sequences);
  const int parts = std::min<int64_t>(ceil_div(tokens, 2), kChunk / 2);
  with_type(call, [&](auto type) {
    const auto kernel = hold_kernel<decltype(type)>;
    launch(kernel, {int64_t{sizes.sequences} * parts, kThreads}, stream, call, cache, parts);
    if (parts > 1) launch(kernel, {sizes.sequences, 32}, stream, call, cache, 0);
  });
}

}  // namespace samebits::linattn
