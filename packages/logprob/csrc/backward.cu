// Backward is a copy with arithmetic on the way: each block recomputes one tile of probabilities
// from its row's state, so no two blocks write the same element.
#include "coefficients.cuh"
#include "samebits/launch.cuh"

namespace samebits::logprob {
namespace {

constexpr int kThreads = 128;
constexpr int kGradientLanes = 1024;  // running sums over a row of a dense upstream gradient

// Grid: rows. A block sums one row of log_softmax's upstream gradient, a thread each lane.
__global__ void __launch_bounds__(kGradientLanes)
    dense_sum_kernel(Rows dense, int vocab_size, float* sums) {
  const float* start = row_start<const float>(dense, blockIdx.x);
  float sum = 0.0f;
#pragma unroll 8
  for (int at = threadIdx.x; at < vocab_size; at += kGradientLanes) sum += start[at];
  sum = block_tree_sum<kGradientLanes>(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

// Grid: rows x tiles. A block writes one tile of the logits' gradient.
template <typename T, bool Capped, bool Dense>
__global__ void __launch_bounds__(kThreads, 8)
    gradient_kernel(Logits logits, Targets targets, const RowState* states, Upstream upstream,
                    Rows grad, int tiles_per_row) {
  constexpr int N = kPerVector<T>;
  const Tile<T> tile(tiles_per_row);
  const int64_t row = tile.row;
  const RowState state = states[row];
  const T* source = row_start<const T>(logits.rows, row);
  T* target = row_start<T>(grad, row);
  const int skew = misalignment(target);
  const int end = state.inverse_temperature != 0.0f ? logits.vocab_size : 0;
  const int first = tile.first_column(skew);

  float direct_sum = Dense ? upstream.dense_sums[row] : 0.0f;
  bool holds_target = false;
#pragma unroll 1
  for (int64_t k = 0; k < targets.per_row; ++k) {
    const int64_t id = target_id(targets, row, k);
    const float of_target = upstream.logprob[row * targets.per_row + k];
    direct_sum += id != targets.ignore_index ? of_target : 0.0f;
    holds_target |= id >= first && id < first + tile.width();
  }
  const Coefficients coefficients(upstream, state, row, direct_sum);
  const SoftCap<Capped> cap(logits.cap);
  const auto gradient = [&](float x, float scaled_direct) {
    const float z = cap(x);
    return cap.backward(coefficients.gradient(log_probability(z, state), scaled_direct), z);
  };

  float values[N];
  // Nearly every tile lies inside its row, is aligned and has no target.
  const bool regular = first >= 0 && first + tile.width() <= end && misalignment(source) == skew;
  if (!Dense && regular && !holds_target) {
    Packed<T, N> raw[kTileVectors];
#pragma unroll
    for (int v = 0; v < kTileVectors; ++v) raw[v].load(source + tile.column(v, skew));
#pragma unroll
    for (int v = 0; v < kTileVectors; ++v) {
      raw[v].to_floats(values);
#pragma unroll
      for (float& value : values) value = gradient(value, 0.0f);
      raw[v].from_floats(values);
      raw[v].store(target + tile.column(v, skew));
    }
    return;
  }

#pragma unroll 1
  for (int v = 0; v < kTileVectors && tile.column(v, skew) < grad.width; ++v) {
    const int column = tile.column(v, skew);
    Packed<T, N> vector;
    vector.load_window(source, column, end, masked_logit<T>());
    float direct[N] = {};
    if constexpr (Dense) {
      Packed<float, N> dense;
      dense.load_window(row_start<const float>(upstream.dense, row), column, end, 0.0f);
      dense.to_floats(direct);
    } else if (holds_target) {
      add_targets(direct, targets, upstream.logprob, row, column);
    }
    vector.to_floats(values);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float scaled_direct = (0.0f + direct[i]) * state.inverse_temperature;
      values[i] = column + i < end ? gradient(values[i], scaled_direct) : 0.0f;
    }
    vector.from_floats(values);
    vector.store_window(target, column, static_cast<int>(grad.width));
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
        launch(gradient_kernel<T, decltype(capped)::value, decltype(dense)::value>,
               {grad.count * tiles, kThreads}, stream, logits, targets, state, upstream, grad,
               tiles);
      });
    });
  });
}

}  // namespace samebits::logprob
