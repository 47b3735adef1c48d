#include "elements.cuh"
#include "moe.h"
#include "samebits/numerics.cuh"
#include "samebits/reduce.cuh"

namespace samebits::moe {
namespace {

// An entry of `order`, and its weight. One that names no row gets row 0 and a NaN weight.
struct Choice {
  int row = 0;
  float weight = 0.0f;
  bool dropped = true, broken = false;

  __device__ __forceinline__ void load(const Rows& order, const Rows& weights, int token, int j) {
    const int entry = row_start<int>(order, token)[j];
    weight = weights.data ? load_float(weights, token, j) : 1.0f;
    dropped = entry < 0;
    row = dropped ? ~entry : entry;
    broken = row >= order.count * order.width;
    if (broken) row = 0, weight = CUDART_NAN_F, dropped = false;
  }
};

// Grid: a warp for each token and tile of kWarpColumns. Its lanes look up the choices, and each
// then sums one vector of their rows.
template <typename T, bool Aligned>
__global__ void __launch_bounds__(kThreads)
    combine_kernel(Rows rows, Rows weights, Rows order, T* result, unsigned tiles) {
  constexpr int kInFlight = sizeof(T) == 2 && Aligned ? 8 : 4;
  if (warp_index() >= order.count * tiles) return;
  const int token = warp_index() / tiles, k = order.width, width = rows.width;
  const int column =
      (warp_index() - int64_t{token} * tiles) * kWarpColumns + lane_index() * kRowVector;

  Choice own;
  if (lane_index() < k) own.load(order, weights, token, lane_index());
  const unsigned kept = __ballot_sync(kAllLanes, !own.dropped);
  const unsigned wanted = column < width ? kept : 0;

  Float8 sums = {};
  for (int first = 0; first < k; first += kInFlight) {
    RowVector<Aligned> vectors[kInFlight];
    unrolled<kInFlight>([&](int j) {
      const int64_t row = __shfl_sync(kAllLanes, own.row, first + j);
      T* source = static_cast<T*>(rows.data) + row * rows.inner_stride;
      if (wanted >> first >> j & 1) vectors[j].load(row_at(source), column, width);
    });
    unrolled<kInFlight>([&](int j) {
      const float weight = __shfl_sync(kAllLanes, own.weight, first + j);
      if (!(wanted >> first >> j & 1)) return;
      Float8 values;
      vectors[j].to_floats(kDtype<T>, values);
      each_column([&](int i) { sums[i] += weight * values[i]; });
    });
  }
  if (column >= width) return;
  store_floats<Aligned>(row_at(result + int64_t{token} * width), column, width, sums);
}

// Grid: a warp for each choice. It writes its row's gradient, and sums its weight's.
template <typename T, bool Aligned>
__global__ void __launch_bounds__(kThreads)
    combine_backward_kernel(Rows rows, Rows weights, Rows order, Rows upstream, T* grad_rows,
                            Rows grad_weights) {
  constexpr int kInFlight = sizeof(T) == 2 && Aligned ? 4 : 2;
  if (warp_index() >= order.count * order.width) return;
  const unsigned index = warp_index(), k = order.width, token = index / k, j = index - token * k;
  const int width = upstream.width;
  Choice choice;
  choice.load(order, weights, token, j);
  const Row gradient = row_at(row_start<T>(upstream, token));
  const Row source = row_at(static_cast<T*>(rows.data) + choice.row * rows.inner_stride);
  const Row target = row_at(grad_rows + int64_t{choice.row} * width);

  Float8 sums = {};
  for (int first = lane_index() * kRowVector; first < width; first += kInFlight * kWarpColumns) {
    RowVector<Aligned> gradients[kInFlight] = {}, sources[kInFlight] = {};
    unrolled<kInFlight>([&](int v) {
      const int column = first + v * kWarpColumns;
      if (column >= width || choice.dropped) return;
      gradients[v].load(gradient, column, width);
      if (grad_weights.data) sources[v].load(source, column, width);
    });
    unrolled<kInFlight>([&](int v) {
      const int column = first + v * kWarpColumns;
      Float8 grads, values;
      gradients[v].to_floats(kDtype<T>, grads);
      sources[v].to_floats(kDtype<T>, values);
      each_column([&](int i) {
        sums[i] += grads[i] * values[i];
        grads[i] *= choice.dropped ? 0.0f : choice.weight;
      });
      if (grad_rows && column < width) store_floats<Aligned>(target, column, width, grads);
    });
  }
  const float sum = warp_pairwise_sum(pairwise_sum(sums));
  if (grad_weights.data && lane_index() == 0) {
    store_float(grad_weights, token, j, choice.broken ? CUDART_NAN_F : sum);
  }
}

}  // namespace

void combine(const Rows& rows, const Rows& weights, const Rows& order, void* result,
             Stream stream) {
  const unsigned tiles = ceil_div(rows.width, kWarpColumns);
  with_row_format(rows, Rows{}, [&](auto element, auto aligned) {
    using T = decltype(element);
    launch(combine_kernel<T, aligned>, {ceil_div(order.count * tiles, kWarps), kThreads}, stream,
           rows, weights, order, static_cast<T*>(result), tiles);
  });
}

void combine_backward(const Rows& rows, const Rows& weights, const Rows& order,
                      const Rows& upstream, void* grad_rows, const Rows& grad_weights,
                      Stream stream) {
  const Grid grid{ceil_div(order.count * order.width, kWarps), kThreads};
  with_row_format(upstream, rows, [&](auto element, auto aligned) {
    using T = decltype(element);
    launch(combine_backward_kernel<T, aligned>, grid, stream, rows, weights, order, upstream,
           static_cast<T*>(grad_rows), grad_weights);
  });
}

}  // namespace samebits::moe
