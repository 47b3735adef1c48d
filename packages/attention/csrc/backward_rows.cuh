// The memory-bound kernels before and after backward's main kernel.
#pragma once

#include "backward_schedule.cuh"
#include "samebits/convert.cuh"
#include "samebits/reduce.cuh"
#include "softmax.cuh"

namespace samebits::attention {

constexpr int kRowThreads = 128, kSinkThreads = 1024;

// One warp fills `work_ends`.
template <int kHeadSize>
__device__ __forceinline__ void count_work(const Backward& call) {
  const int count = call.problem.sequences.count, lane = threadIdx.x;
  for (int first = 0, before = 0; first < count; first += kWarp) {
    const int s = first + lane;
    int sum = s < count ? Schedule<kHeadSize>(call, s).count_items() * call.problem.kv_heads : 0;
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const int other = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane >= distance) sum += other;
    }
    if (s < count) call.workspace.work_ends[s] = before + sum;
    before += __shfl_sync(kAllLanes, sum, kWarp - 1);
  }
}

__device__ __forceinline__ void load_vector(Dtype dtype, const Heads& x, int batch, int row,
                                            int head, int channel, float (&values)[8]) {
  const int64_t at = batch * x.batch_stride + row * x.row_stride + head * x.head_stride + channel;
  const uint4 vector = *reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(x.data) + at);
  const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
  dtype == Dtype::kFloat16 ? unpack_all<__half>(words, values)
                           : unpack_all<__nv_bfloat16>(words, values);
}

// Grid: a block that counts the work, then one for each query row, which computes its deltas.
// Together they zero the counters.
template <int kHeadSize>
__global__ void __launch_bounds__(kRowThreads)
    backward_prepare_kernel(const __grid_constant__ Backward call) {
  const BackwardWorkspace& workspace = call.workspace;
  const int64_t counters = 1 + workspace.dq_counters + workspace.dkv_counters;
  for (int64_t i = int64_t{blockIdx.x} * kRowThreads + threadIdx.x; i < counters;
       i += int64_t{gridDim.x} * kRowThreads) {
    workspace.counters[i] = 0;
  }
  if (blockIdx.x == 0) {
    if (threadIdx.x < kWarp) count_work<kHeadSize>(call);
    return;
  }

  constexpr int kLanes = kHeadSize / 8;
  const int heads = call.problem.heads, rows = call.problem.sequences.query_rows;
  const int batch = (blockIdx.x - 1) / rows, row = (blockIdx.x - 1) % rows;
  const int channel = threadIdx.x % kLanes * 8;
#pragma unroll 2
  for (int first = 0; first < heads; first += kRowThreads / kLanes) {
    const int head = first + threadIdx.x / kLanes, read = min(head, heads - 1);
    float upstream[8], result[8], sum = 0;
    load_vector(call.problem.dtype, call.upstream, batch, row, read, channel, upstream);
    load_vector(call.problem.dtype, call.result, batch, row, read, channel, result);
    unrolled<8>([&](int i) { sum = fmaf(upstream[i], result[i], sum); });
#pragma unroll
    for (int half = kLanes / 2; half > 0; half /= 2) sum = butterfly_add(sum, half);
    if (channel == 0 && head < heads) {
      workspace.delta[(int64_t{batch} * heads + head) * rows + row] = sum;
    }
  }
}

// The first packed sequence that ends after `row`, or else the last. It passes over ends outside
// the tensor, whose sequences are empty.
__device__ __forceinline__ int packed_sequence_of(const Indices& ends, int count, int rows,
                                                  int row) {
  int low = 0;
  for (int high = count - 1; low < high;) {
    const int middle = (low + high) / 2;
    int at = middle, end;
    do {
      end = clamped_index(ends, at, rows, -1, rows + 1);
    } while ((end < 0 || end > rows) && --at >= low);
    if (at >= low && end > row) {
      high = at;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// The row's position in its band, or -1 if it is in none.
__device__ __forceinline__ int position_of(const Problem& problem, bool is_key, int batch,
                                           int row) {
  const Sequences& all = problem.sequences;
  if (all.count == 0) return -1;
  const int s = !all.packed ? batch
                : is_key    ? packed_sequence_of(all.key_ends, all.count, all.key_rows, row)
                            : packed_sequence_of(all.query_ends, all.count, all.query_rows, row);
  const Band band = band_at(problem, s);
  const int position = row - (is_key ? band.key_start : band.query_start);
  return position >= 0 && position < (is_key ? band.keys : band.queries) ? position : -1;
}

// Grid: a warp for each query row, which scales and rounds its dq, then one for each key row. Rows
// that the main kernel left out get zeros.
template <int kHeadSize>
__global__ void __launch_bounds__(kRowThreads)
    backward_finish_kernel(const __grid_constant__ Backward call) {
  constexpr int kLanes = kHeadSize / 8;
  const Problem& problem = call.problem;
  const int query_rows = problem.sequences.query_rows, key_rows = problem.sequences.key_rows;
  const int lane = threadIdx.x % kWarp;
  const int64_t index = int64_t{blockIdx.x} * (kRowThreads / kWarp) + threadIdx.x / kWarp;

  if (const int64_t key = index - int64_t{call.batches} * query_rows; key >= 0) {
    if (key >= int64_t{call.batches} * key_rows) return;
    if (position_of(problem, true, key / key_rows, key % key_rows) >= 0) return;
    const int vectors = problem.kv_heads * kLanes;
    for (int i = lane; i < vectors; i += kWarp) {
      static_cast<uint4*>(call.grad_k)[key * vectors + i] = {};
      static_cast<uint4*>(call.grad_v)[key * vectors + i] = {};
    }
    return;
  }

  const int batch = index / query_rows, row = index % query_rows;
  const int query = position_of(problem, false, batch, row), vectors = problem.heads * kLanes;
  uint4* __restrict__ grad_q = static_cast<uint4*>(call.grad_q) + index * vectors;
  if (query < 0) {
    for (int i = lane; i < vectors; i += kWarp) grad_q[i] = {};
    return;
  }
  const float* sums = call.workspace.dq_sums + swizzled_channel(query, lane % kLanes * 8) +
                      (int64_t{batch} * problem.heads * query_rows + row) * kHeadSize;
#pragma unroll 4
  for (int i = lane; i < vectors; i += kWarp) {
    const auto* source =
        reinterpret_cast<const float4*>(sums + int64_t{i / kLanes} * query_rows * kHeadSize);
    const float4 low = __ldg(source), high = __ldg(source + 1);
    float values[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    unrolled<8>([&](int j) { values[j] *= problem.scale; });
    uint32_t words[4];
    problem.dtype == Dtype::kFloat16 ? pack_all<__half>(values, words)
                                     : pack_all<__nv_bfloat16>(values, words);
    grad_q[i] = {words[0], words[1], words[2], words[3]};
  }
}

// Grid: a block for each head. A sink has no value, so its gradient is the sum of -P delta.
__global__ void __launch_bounds__(kSinkThreads, 1)
    sinks_gradient_kernel(const __grid_constant__ Backward call) {
  const Problem& problem = call.problem;
  const int head = blockIdx.x, rows = problem.sequences.query_rows;
  const float sink = problem.dtype == Dtype::kFloat16 ? sink_of<__half>(problem, head)
                                                      : sink_of<__nv_bfloat16>(problem, head);
  float sum = 0;
  for (int batch = 0; batch < call.batches; ++batch) {
    const int64_t first = (int64_t{batch} * problem.heads + head) * rows;
#pragma unroll 4
    for (int row = threadIdx.x; row < rows; row += kSinkThreads) {
      const float lse = call.lse[first + row], delta = call.workspace.delta[first + row];
      // A row in no sequence may have any delta.
      if (lse != INFINITY) sum -= sm90::fast_exp2(sink - lse) * delta;
    }
  }
  sum = block_tree_sum<kSinkThreads>(sum);
  if (threadIdx.x == 0) call.grad_sinks[head] = sum;
}

}  // namespace samebits::attention
