// The last, elementwise kernels of the backward pass: through GDN-2's w and the fused gate, and the
// padding's gradients.
#include "backward.h"
#include "dispatch.cuh"
#include "inputs.cuh"

namespace samebits::linattn {
namespace {

constexpr int kThreads = 256, kGroups = kThreads / 8;

// How many tokens belong to some sequence. No kernel has written the others' gradients.
__device__ __forceinline__ int64_t valid_tokens(const Call& call) {
  if (!call.offsets.data) return int64_t{call.sizes.batch} * call.sizes.tokens;
  return get_sequence(call, Cache{}, call.sizes.sequences).start;
}

// Grid: tokens x heads, 32 to a CTA. Eight lanes take one row of one head.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    write_gate_backward_kernel(const __grid_constant__ Call call, TokenTensor grad_v,
                               TokenTensor grad_w) {
  const Sizes& sizes = call.sizes;
  const int64_t number = int64_t{blockIdx.x} * kGroups + thread_index() / 8,
                flat = number / sizes.heads;
  const int batch = flat / sizes.tokens, token = flat % sizes.tokens, head = number % sizes.heads;
  const auto row_of = [&](const TokenTensor& x) { return address(x, batch, token, head); };
  const int width = batch < sizes.batch ? sizes.value_dim : 0;
  AccFragment grad[kHeadTiles], v[kHeadTiles];
  load_row<T>(grad, row_of(grad_v), width);
  load_row<T>(v, row_of(call.v), width);
#pragma unroll
  for (int p = 0; p < kHeadTiles; ++p) {
    const int column = p * kTileWidth + thread_column();
    if (column >= width) break;
    const AccFragment w = load_eight(row_of(call.w), column, call.w.dtype, true);
    store_eight(row_of(grad_w), column, grad_w.dtype, grad[p] * v[p]);
    grad[p] = grad[p] * w;
  }
  store_row<T>(grad, row_of(grad_v), width);
}

__host__ __device__ inline int gates_per_head(const Call& call) {
  return call.rule == Rule::kGdn ? 1 : call.sizes.key_dim;
}

// Grid: token tiles x gates, a thread for each. It goes through kGateTile tokens, and leaves its
// partial sums of the gradients of A_log and dt_bias.
__global__ void __launch_bounds__(kThreads)
    gate_backward_kernel(const __grid_constant__ Call call, GateGradParams grads, int64_t count) {
  const int64_t number = int64_t{blockIdx.x} * kThreads + thread_index();
  if (number >= count) return;
  const Gate& gate = call.gate;
  const int per_head = gates_per_head(call), gates = call.sizes.heads * per_head;
  const int column = number % gates, head = column / per_head, channel = column % per_head;
  const float rate = gate_rate(gate, head), bias = parameter(gate.bias, column);
  const int64_t first = number / gates * kGateTile, valid = valid_tokens(call);
  int batch = first / call.sizes.tokens, token = first % call.sizes.tokens;
  float grad_log_rate = 0, grad_bias = 0;
  constexpr int kUnroll = 8;
  for (int64_t start = first; start < min(first + kGateTile, valid); start += kUnroll) {
    RawScalar raw[kUnroll];
    float upstream[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      raw[i] =
          RawScalar(address(call.g, batch, token, head), channel, call.g.dtype, start + i < valid);
      upstream[i] = start + i < valid ? grads.grad_gate[(start + i) * gates + column] : 0;
      if (++token == call.sizes.tokens) token = 0, ++batch;
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      if (start + i >= valid) break;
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
      grad_log_rate += by_rate, grad_bias += grad;
    }
  }
  reinterpret_cast<float2*>(grads.sums)[number] = {grad_log_rate, grad_bias};
}

constexpr int kSumThreads = 1024;

// Grid: heads. A CTA adds one head's partial sums in a fixed order.
__global__ void __launch_bounds__(kSumThreads)
    reduce_gate_parameters_kernel(const __grid_constant__ Call call, GateGradParams grads,
                                  int64_t tiles) {
  auto& partials = shared_storage<float2[kSumThreads]>();
  const int per_head = gates_per_head(call), head = blockIdx.x, index = thread_index();
  const int lanes = per_head == 1 ? 1 : kMaxHeadDim, channel = index % lanes;
  float2 sum{};
  if (call.offsets.data && *call.malformed) sum.x = sum.y = __uint_as_float(0x7fffffffu);
  const float2* sums = reinterpret_cast<const float2*>(grads.sums) + head * per_head + channel;
#pragma unroll 4
  for (int64_t tile = index / lanes; tile < tiles && channel < per_head;
       tile += kSumThreads / lanes) {
    const float2 partial = sums[tile * call.sizes.heads * per_head];
    sum.x += partial.x, sum.y += partial.y;
  }
  for (int half = kSumThreads / 2; half > 0; half /= 2) {
    if (index >= half && index < 2 * half) partials[index] = sum;
    __syncthreads();
    if (index < half) sum.x += partials[index + half].x;
    if (index < half && half >= lanes) sum.y += partials[index + half].y;
  }
  if (grads.log_rate.data && index == 0)
    store_one(grads.log_rate.data, head, grads.log_rate.dtype, sum.x);
  if (grads.bias.data && index < per_head) {
    store_one(grads.bias.data, head * per_head + index, grads.bias.dtype, sum.y);
  }
}

// Grid: any. CTAs take the padding's tokens in turn.
__global__ void __launch_bounds__(kThreads)
    fill_tail_kernel(const __grid_constant__ Call call, Array out, int64_t width) {
  const Sequence tail = get_sequence(call, Cache{}, call.sizes.sequences);
  for (int64_t token = tail.start + blockIdx.x; token < call.sizes.tokens; token += gridDim.x) {
    for (int64_t at = thread_index(); at < width; at += kThreads) {
      store_one(out.data, token * width + at, out.dtype, tail.fill_value());
    }
  }
}

}  // namespace

void write_gate_backward(const Call& call, const TokenTensor& grad_v, const TokenTensor& grad_w,
                         Stream stream) {
  const int64_t rows = int64_t{call.sizes.batch} * call.sizes.tokens * call.sizes.heads;
  if (rows == 0) return;
  with_type(call, [&](auto type) {
    launch(write_gate_backward_kernel<decltype(type)>, {ceil_div(rows, kGroups), kThreads}, stream,
           call, grad_v, grad_w);
  });
}

void gate_backward(const Call& call, const GateGradParams& grads, Stream stream) {
  const int64_t tiles = ceil_div(int64_t{call.sizes.batch} * call.sizes.tokens, kGateTile);
  const int64_t count = tiles * call.sizes.heads * gates_per_head(call);
  if (count)
    launch(gate_backward_kernel, {ceil_div(count, kThreads), kThreads}, stream, call, grads, count);
  if (grads.log_rate.data || grads.bias.data) {
    const Grid grid{call.sizes.heads, kSumThreads, kSumThreads * sizeof(float2)};
    launch(reduce_gate_parameters_kernel, grid, stream, call, grads, tiles);
  }
}

void fill_tail(const Call& call, const Array& out, int64_t width, Stream stream) {
  launch(fill_tail_kernel, {4 * multiprocessors(stream), kThreads}, stream, call, out, width);
}

}  // namespace samebits::linattn
