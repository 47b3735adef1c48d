// From the gradients of the recurrence's terms to those of a call's inputs: passes over tokens.
#include "dispatch.cuh"
#include "features.cuh"

namespace samebits::linattn {
namespace {

constexpr int kThreads = 256, kGroups = kThreads / 8;

// How many tokens belong to a sequence. No chunk wrote the others' gradients.
__device__ __forceinline__ int64_t live_tokens(const Call& call) {
  if (!call.offsets.data) return int64_t{call.sizes.batch} * call.sizes.tokens;
  return sequence_of(call, Cache{}, call.sizes.sequences).start;
}

// Eight lanes take one row of one head.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    values_kernel(const __grid_constant__ Call call, Tokens of_v, Tokens of_w) {
  const Sizes& sizes = call.sizes;
  const int64_t number = int64_t{blockIdx.x} * kGroups + thread() / 8, flat = number / sizes.heads;
  const int batch = flat / sizes.tokens, token = flat % sizes.tokens, head = number % sizes.heads;
  const auto row_of = [&](const Tokens& x) { return address(x, batch, token, head); };
  const int width = batch < sizes.batch ? sizes.value_dim : 0;
  Block grad[kPanels], v[kPanels];
  load_row<T>(grad, row_of(of_v), width);
  load_row<T>(v, row_of(call.v), width);
#pragma unroll
  for (int p = 0; p < kPanels; ++p) {
    const int column = p * kPanelWidth + own_column();
    if (column >= width) break;
    const Block w = load_eight(row_of(call.w), column, call.w.dtype, true);
    store_eight(row_of(of_w), column, of_w.dtype, grad[p] * v[p]);
    grad[p] = grad[p] * w;
  }
  store_row<T>(grad, row_of(of_v), width);
}

__host__ __device__ inline int gates_per_head(const Call& call) {
  return call.rule == Rule::kGdn ? 1 : call.sizes.key_dim;
}

// A thread takes one gate of kGateTile tokens, and leaves its share of the parameters' gradients.
__global__ void __launch_bounds__(kThreads)
    gates_kernel(const __grid_constant__ Call call, GateGradients grads, int64_t count) {
  const int64_t number = int64_t{blockIdx.x} * kThreads + thread();
  if (number >= count) return;
  const Gate& gate = call.gate;
  const int per_head = gates_per_head(call), gates = call.sizes.heads * per_head;
  const int column = number % gates, head = column / per_head, channel = column % per_head;
  const float rate = gate_rate(gate, head), bias = parameter(gate.bias, column);
  const int64_t first = number / gates * kGateTile, live = live_tokens(call);
  int batch = first / call.sizes.tokens, token = first % call.sizes.tokens;
  float of_log_rate = 0, of_bias = 0;
  constexpr int kAtOnce = 8;
  for (int64_t start = first; start < min(first + kGateTile, live); start += kAtOnce) {
    Scalar raw[kAtOnce];
    float upstream[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      raw[i] = Scalar(address(call.g, batch, token, head), channel, call.g.dtype, start + i < live);
      upstream[i] = start + i < live ? grads.of_gate[(start + i) * gates + column] : 0;
      if (++token == call.sizes.tokens) token = 0, ++batch;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (start + i >= live) break;
      const float a = raw[i].as(call.g.dtype) + bias;
      float grad, by_rate;
      if (gate.kind == GateKind::kSoftplus) {
        grad = upstream[i] * -rate * sigmoid(a);
        by_rate = upstream[i] != 0 ? upstream[i] * -rate * softplus(a) : 0;  // a may be infinite
      } else {
        grad = upstream[i] * gate.lower_bound * rate * sigmoid(rate * a) * sigmoid(-rate * a);
        by_rate = grad != 0 ? grad * a : 0;
      }
      store_one(grads.g.data, (start + i) * gates + column, grads.g.dtype, grad);
      of_log_rate += by_rate, of_bias += grad;
    }
  }
  reinterpret_cast<float2*>(grads.sums)[number] = {of_log_rate, of_bias};
}

constexpr int kSumThreads = 1024;

// A block sums the shares of one head, in a fixed order.
__global__ void __launch_bounds__(kSumThreads)
    parameters_kernel(const __grid_constant__ Call call, GateGradients grads, int64_t tiles) {
  auto& shares = shared_memory<float2[kSumThreads]>();
  const int per_head = gates_per_head(call), head = blockIdx.x, own = thread();
  const int lanes = per_head == 1 ? 1 : kWidest, channel = own % lanes;
  float2 sum{};
  if (call.offsets.data && *call.malformed) sum.x = sum.y = __uint_as_float(0x7fffffffu);
  const float2* sums = reinterpret_cast<const float2*>(grads.sums) + head * per_head + channel;
#pragma unroll 4
  for (int64_t tile = own / lanes; tile < tiles && channel < per_head;
       tile += kSumThreads / lanes) {
    const float2 share = sums[tile * call.sizes.heads * per_head];
    sum.x += share.x, sum.y += share.y;
  }
  for (int half = kSumThreads / 2; half > 0; half /= 2) {
    if (own >= half && own < 2 * half) shares[own] = sum;
    __syncthreads();
    if (own < half) sum.x += shares[own + half].x;
    if (own < half && half >= lanes) sum.y += shares[own + half].y;
  }
  if (grads.log_rate.data && own == 0)
    store_one(grads.log_rate.data, head, grads.log_rate.dtype, sum.x);
  if (grads.bias.data && own < per_head) {
    store_one(grads.bias.data, head * per_head + own, grads.bias.dtype, sum.y);
  }
}

__global__ void __launch_bounds__(kThreads)
    tail_kernel(const __grid_constant__ Call call, Array out, int64_t width) {
  const Sequence tail = sequence_of(call, Cache{}, call.sizes.sequences);
  for (int64_t token = tail.start + blockIdx.x; token < call.sizes.tokens; token += gridDim.x) {
    for (int64_t at = thread(); at < width; at += kThreads) {
      store_one(out.data, token * width + at, out.dtype, tail.filler());
    }
  }
}

}  // namespace

void finish_values(const Call& call, const Tokens& of_v, const Tokens& of_w, Stream stream) {
  const int64_t rows = int64_t{call.sizes.batch} * call.sizes.tokens * call.sizes.heads;
  if (rows == 0) return;
  with_type(call, [&](auto type) {
    launch(values_kernel<decltype(type)>, {ceil_div(rows, kGroups), kThreads}, stream, call, of_v,
           of_w);
  });
}

void finish_gates(const Call& call, const GateGradients& grads, Stream stream) {
  const int64_t tiles = ceil_div(int64_t{call.sizes.batch} * call.sizes.tokens, kGateTile);
  const int64_t count = tiles * call.sizes.heads * gates_per_head(call);
  if (count)
    launch(gates_kernel, {ceil_div(count, kThreads), kThreads}, stream, call, grads, count);
  if (grads.log_rate.data || grads.bias.data) {
    const Grid grid{call.sizes.heads, kSumThreads, kSumThreads * sizeof(float2)};
    launch(parameters_kernel, grid, stream, call, grads, tiles);
  }
}

void fill_tail(const Call& call, const Array& out, int64_t width, Stream stream) {
  launch(tail_kernel, {4 * multiprocessors(stream), kThreads}, stream, call, out, width);
}

}  // namespace samebits::linattn
