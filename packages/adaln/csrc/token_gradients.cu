// The inputs' gradients for any width, alignment and mix of dtypes. A block sweeps its token's row
// twice, the second time from the cache.
#include "gradient.cuh"
#include "samebits/launch.cuh"

namespace samebits::adaln {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kSpan = kWarp * kRowVector;  // the columns that a warp sums
constexpr int kMaxSpans = 2 * kWarp;

// Grid: tokens.
template <bool Aligned>
__global__ void __launch_bounds__(kMaxThreads, 1)
    token_kernel(Backward call, TableGrads per_token) {
  __shared__ float span_sums[kMaxSpans][2];
  const int token = blockIdx.x, width = call.shape.width, lane = threadIdx.x % kWarp;
  const int first_column = threadIdx.x * kRowVector, step = blockDim.x * kRowVector;
  const TokenState state = call.state[token];
  const Place place = place_of(call.shape, token, state.bank);
  const Row x = row_of(call.x, place), grad_y = row_of(call.grad_y, place);
  const Row scale = row_of(call.tables.scale, place), weight = row_of(call.tables.weight, {});

  // A table row with one token gets a fold of one term.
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
    Float8 w, factor;
    each_column([&](int i) { w[i] = 1.0f; });
    if (weight.data) load_floats<Aligned>(weight, column, width, w);
    raw_x.to_floats(x.dtype, n), raw_grad.to_floats(grad_y.dtype, g);
    normalise(n, state);
    if (write_terms) {
      write_term(kShift, column, g, [](int) { return 1.0f; });
      write_term(kScale, column, g, [&](int i) { return n[i] * w[i]; });
    }
    raw_scale.to_floats(scale.dtype, factor);
    each_column([&](int i) { g[i] = g[i] * (factor[i] + 1.0f) * w[i]; });
  };

  float sum = 0.0f;
  if (grad_y.data) {
    for (int column = first_column; column - lane * kRowVector < width; column += step) {
      Float8 g = {}, n = {};
      if (column < width) load_g_and_n(column, g, n, true);
      each_column([&](int i) { n[i] = Aligned || column + i < width ? g[i] * n[i] : 0.0f; });
      sum = warp_pairwise_sums(pairwise_sum(g), pairwise_sum(n));
      if (lane < 2) span_sums[column / kSpan][lane] = sum;
    }
    __syncthreads();
    const auto of_span = [&](int span, int which) {
      return span * kSpan < width ? span_sums[span][which] : 0.0f;
    };
    sum = warp_pairwise_sums(of_span(2 * lane, 0) + of_span(2 * lane + 1, 0),
                             of_span(2 * lane, 1) + of_span(2 * lane + 1, 1));
  }
  if (!call.grad_x.data) return;
  const Means means(call, __shfl_sync(kAllLanes, sum, 0), __shfl_sync(kAllLanes, sum, 1));

  const Row grad_x = row_of(call.grad_x, token);
  for (int column = first_column; column < width; column += step) {
    Float8 g = {}, other;
    if (grad_y.data) {
      load_g_and_n(column, g, other, false);
      means.through_norm(g, other, state.rstd);
    }
    if (call.branch.data) {
      round_to(grad_x.dtype, g);
      each_column([&](int i) { g[i] += state.zero; });
      if (call.grad_updated.data) {
        load_floats<Aligned>(row_of(call.grad_updated, place), column, width, other);
        each_column([&](int i) { g[i] += other[i]; });
        round_to(grad_x.dtype, g);
      }
      if (per_token.of[kGate].data) {
        load_floats<Aligned>(row_of(call.branch, place), column, width, other);
        write_term(kGate, column, g, [&](int i) { return other[i]; });
      }
      if (call.grad_branch.data) {
        load_floats<Aligned>(row_of(call.tables.gate, place), column, width, other);
        each_column([&](int i) { other[i] *= g[i]; });
        store_floats<Aligned>(row_of(call.grad_branch, token), column, width, other);
      }
    }
    store_floats<Aligned>(grad_x, column, width, g);
  }
}

}  // namespace

void token_gradients(const Backward& call, const TableGrads& per_token, bool aligned,
                     int min_threads, Stream stream) {
  if (call.shape.width > kMaxSpans * kSpan) throw std::length_error("samebits: row too wide");
  const int threads = threads_for_row(call.shape.width, 4, min_threads);
  launch(aligned ? token_kernel<true> : token_kernel<false>, {call.shape.tokens, threads}, stream,
         call, per_token);
}

}  // namespace samebits::adaln
