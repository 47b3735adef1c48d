// The general backward for x and the branch: any width, alignment and mix of dtypes.
#include "gradient.cuh"
#include "samebits/launch.cuh"

namespace samebits::adaln {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kWarpColumns = kWarp * kRowVector;  // that a warp sums in one step
constexpr int kMaxWarpSums = 2 * kWarp;

// Grid: one block a token. The block passes over the row twice, a vector a thread at each step. The
// first pass sums g and g * n, and the second, which reads from the cache, stores the gradients.
// `per_token` holds the gradients of tables that have a row for each token.
template <bool Aligned>
__global__ void __launch_bounds__(kMaxThreads, 1)
    token_gradients_kernel(Backward call, TableGrads per_token) {
  __shared__ float warp_sums[kMaxWarpSums][2];
  const int token = blockIdx.x, width = call.shape.width, lane = threadIdx.x % kWarp;
  const int first_column = threadIdx.x * kRowVector, step = blockDim.x * kRowVector;
  const TokenState state = call.state[token];
  const TokenCoord coord = token_coord(call.shape, token, state.bank);
  const Row x = row_of(call.x, coord), grad_y = row_of(call.grad_y, coord);
  const Row scale = row_of(call.tables.scale, coord), weight = row_of(call.tables.weight, {});

  // Such a gradient is a sum of one term, a * b. Like every fold, it starts from +0.
  const auto write_term = [&](Table table, int column, const Float8& a, auto b) {
    if (!per_token.of[table].data) return;
    Float8 term;
    each_column([&](int i) { term[i] = 0.0f + a[i] * b(i); });
    store_floats<Aligned>(row_of(per_token.of[table], token), column, width, term);
  };
  const auto load_g_and_n = [&](int column, Float8& g, Float8& n, bool write_terms) {
    RowVector<Aligned> raw_x, raw_grad, raw_scale;
    raw_x.load(x, column, width), raw_grad.load(grad_y, column, width);
    raw_scale.load(scale, column, width);
    Float8 w, scales;
    each_column([&](int i) { w[i] = 1.0f; });
    if (weight.data) load_floats<Aligned>(weight, column, width, w);
    raw_x.to_floats(x.dtype, n), raw_grad.to_floats(grad_y.dtype, g);
    normalize(n, state);
    if (write_terms) {
      write_term(kShift, column, g, [](int) { return 1.0f; });
      write_term(kScale, column, g, [&](int i) { return n[i] * w[i]; });
    }
    raw_scale.to_floats(scale.dtype, scales);
    each_column([&](int i) { g[i] = g[i] * (scales[i] + 1.0f) * w[i]; });
  };

  float sum = 0.0f;
  if (grad_y.data) {
    for (int column = first_column; column - lane * kRowVector < width; column += step) {
      Float8 g = {}, n = {};
      if (column < width) load_g_and_n(column, g, n, true);
      each_column([&](int i) { n[i] = Aligned || column + i < width ? g[i] * n[i] : 0.0f; });
      sum = warp_pairwise_sums(pairwise_sum(g), pairwise_sum(n));
      if (lane < 2) warp_sums[column / kWarpColumns][lane] = sum;
    }
    __syncthreads();
    const auto warp_sum = [&](int index, int which) {
      return index * kWarpColumns < width ? warp_sums[index][which] : 0.0f;
    };
    sum = warp_pairwise_sums(warp_sum(2 * lane, 0) + warp_sum(2 * lane + 1, 0),
                             warp_sum(2 * lane, 1) + warp_sum(2 * lane + 1, 1));
  }
  if (!call.grad_x.data) return;
  const RowMeans means(call, __shfl_sync(kAllLanes, sum, 0), __shfl_sync(kAllLanes, sum, 1));

  const Row grad_x = row_of(call.grad_x, token);
  for (int column = first_column; column < width; column += step) {
    Float8 g = {}, operand;
    if (grad_y.data) {
      load_g_and_n(column, g, operand, false);
      means.norm_backward(g, operand, state.rstd);
    }
    if (call.branch.data) {
      round_to(grad_x.dtype, g);
      each_column([&](int i) { g[i] += state.zero; });
      if (call.grad_updated.data) {
        load_floats<Aligned>(row_of(call.grad_updated, coord), column, width, operand);
        each_column([&](int i) { g[i] += operand[i]; });
        round_to(grad_x.dtype, g);
      }
      if (per_token.of[kGate].data) {
        load_floats<Aligned>(row_of(call.branch, coord), column, width, operand);
        write_term(kGate, column, g, [&](int i) { return operand[i]; });
      }
      if (call.grad_branch.data) {
        load_floats<Aligned>(row_of(call.tables.gate, coord), column, width, operand);
        each_column([&](int i) { operand[i] *= g[i]; });
        store_floats<Aligned>(row_of(call.grad_branch, token), column, width, operand);
      }
    }
    store_floats<Aligned>(grad_x, column, width, g);
  }
}

}  // namespace

void token_gradients(const Backward& call, const TableGrads& per_token, bool aligned,
                     int min_threads, Stream stream) {
  if (call.shape.width > kMaxWarpSums * kWarpColumns) {
    throw std::length_error("samebits: row too wide");
  }
  const int threads = threads_for_row(call.shape.width, 4, min_threads);
  launch(aligned ? token_gradients_kernel<true> : token_gradients_kernel<false>,
         {call.shape.tokens, threads}, stream, call, per_token);
}

}  // namespace samebits::adaln
