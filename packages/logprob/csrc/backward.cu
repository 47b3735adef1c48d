// Backward is element-wise and memory-bound: it recomputes the probabilities from the row's state.
#include "coefficients.cuh"
#include "samebits/launch.cuh"

namespace samebits::logprob {
namespace {

constexpr int kThreads = 128;
constexpr int kGradientLanes = 1024;  // interleaved sums, fixed by the contract

// Grid: one block a row. It sums log_softmax's upstream gradient: each thread adds every 1024th
// column, and a tree joins the threads.
__global__ void __launch_bounds__(kGradientLanes)
    dense_sum_kernel(Rows dense, int vocab_size, float* sums) {
  const float* start = row_start<const float>(dense, blockIdx.x);
  float sum = 0.0f;
#pragma unroll 8
  for (int at = threadIdx.x; at < vocab_size; at += kGradientLanes) sum += start[at];
  sum = block_tree_sum<kGradientLanes>(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

// Grid: rows x tiles. Each thread loads kTileVectors vectors of logits and stores their gradients,
// possibly over them. `Dense` is for log_softmax, which has an upstream gradient for every column.
template <typename T, bool Capped, bool Dense>
__global__ void __launch_bounds__(kThreads, 8)
    backward_kernel(Logits logits, Targets targets, const RowState* states, Upstream upstream,
                    Rows grad, int tiles_per_row) {
  constexpr int N = kPerVector<T>;
  const Tile<T> tile(tiles_per_row);
  const int64_t row = tile.row;
  const RowState state = states[row];
  const T* source = row_start<const T>(logits.rows, row);
  T* destination = row_start<T>(grad, row);
  const int offset = misalignment(destination);
  const int end = state.inverse_temperature != 0.0f ? logits.vocab_size : 0;
  const int first = tile.first_column(offset);

  float direct_sum = Dense ? upstream.dense_sums[row] : 0.0f;
  bool has_target = false;
#pragma unroll 1
  for (int64_t k = 0; k < targets.per_row; ++k) {
    const int64_t id = target_id(targets, row, k);
    const float grad_target = upstream.logprob[row * targets.per_row + k];
    direct_sum += id != targets.ignore_index ? grad_target : 0.0f;
    has_target |= id >= first && id < first + tile.width();
  }
  const Coefficients coefficients(upstream, state, row, direct_sum);
  const SoftCap<Capped> cap(logits.cap);
  const auto gradient = [&](float x, float scaled_direct) {
    const float z = cap(x);
    return cap.backward(coefficients.gradient(log_probability(z, state), scaled_direct), z);
  };

  float values[N];
  // The fast path, for nearly every tile: inside the row, aligned, and with no target.
  const bool interior = first >= 0 && first + tile.width() <= end && misalignment(source) == offset;
  if (!Dense && interior && !has_target) {
    Packed<T, N> raw[kTileVectors];
#pragma unroll
    for (int v = 0; v < kTileVectors; ++v) raw[v].load(source + tile.column(v, offset));
#pragma unroll
    for (int v = 0; v < kTileVectors; ++v) {
      raw[v].to_floats(values);
#pragma unroll
      for (float& value : values) value = gradient(value, 0.0f);
      raw[v].from_floats(values);
      raw[v].store(destination + tile.column(v, offset));
    }
    return;
  }

#pragma unroll 1
  for (int v = 0; v < kTileVectors && tile.column(v, offset) < grad.width; ++v) {
    const int column = tile.column(v, offset);
    Packed<T, N> vector;
    vector.load_window(source, column, end, masked_logit<T>());
    float direct[N] = {};
    if constexpr (Dense) {
      Packed<float, N> dense;
      dense.load_window(row_start<const float>(upstream.dense, row), column, end, 0.0f);
      dense.to_floats(direct);
    } else if (has_target) {
      add_targets(direct, targets, upstream.logprob, row, column);
    }
    vector.to_floats(values);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float scaled_direct = (0.0f + direct[i]) * state.inverse_temperature;
      values[i] = column + i < end ? gradient(values[i], scaled_direct) : 0.0f;
    }
    vector.from_floats(values);
    vector.store_window(destination, column, static_cast<int>(grad.width));
  }
}

}  // namespace

void score_backward(const Logits& logits, const Targets& targets, const RowState* state,
                    const Upstream& upstream, const Rows& grad, Stream stream) {
  const bool is_dense = upstream.dense.data != nullptr;
  if (is_dense) {
    launch(dense_sum_kernel, {grad.count, kGradientLanes}, stream, upstream.dense,
           logits.vocab_size, upstream.dense_sums);
  }
  with_float_type(logits.rows.dtype, [&](auto element) {
    using T = decltype(element);
    const int tiles = Tile<T>::per_row(grad.width, kThreads);
    with_flag(logits.cap != 0.0f, [&](auto capped) {
      with_flag(is_dense, [&](auto dense) {
        launch(backward_kernel<T, decltype(capped)::value, decltype(dense)::value>,
               {grad.count * tiles, kThreads}, stream, logits, targets, state, upstream, grad,
               tiles);
      });
    });
  });
}

}  // namespace samebits::logprob
