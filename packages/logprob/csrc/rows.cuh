// A row's prologue (is it skipped or invalid?) and epilogue (its outputs), sharded or not.
#pragma once

#include "summary.cuh"

namespace samebits::logprob {

constexpr float kMinTemperature = 1e-30f, kMaxTemperature = 1e30f;

struct RowStatus {
  bool active;   // not masked, and not all of its targets are ignored
  bool invalid;  // a target or the temperature is out of range, so the row is NaN
  float temperature;

  __device__ float scale() const { return float(kLog2e) / (invalid ? 1.0f : temperature); }
};

// What the temperature alone says of a row.
__device__ __forceinline__ RowStatus temperature_status(const RowOptions& options, int64_t row) {
  const float temperature = options.temperatures ? options.temperatures[row] : options.temperature;
  return {true, !(temperature >= kMinTemperature && temperature <= kMaxTemperature), temperature};
}

// Called by whole warps. A shard doesn't know the vocabulary's size, and passes none.
__device__ __forceinline__ RowStatus row_status(const Targets& targets, const RowOptions& options,
                                                int64_t row, int vocab_size = -1) {
  const RowStatus status = temperature_status(options, row);
  bool scored = targets.per_row == 0, invalid = status.invalid;
#pragma unroll 1
  for (int64_t k = threadIdx.x % kWarp; k < targets.per_row; k += kWarp) {
    const int64_t id = target_id(targets, row, k);
    if (id == targets.ignore_index) continue;
    scored = true, invalid |= vocab_size >= 0 && (id < 0 || id >= vocab_size);
  }
  const bool unmasked = options.mask == nullptr || options.mask[row];
  return {__any_sync(kAllLanes, scored) && unmasked, __any_sync(kAllLanes, invalid) != 0,
          status.temperature};
}

// Called by a warp that has the whole row's summary. `target_logit(k, id)` is a target's capped
// logit.
template <bool Stats, typename TargetLogit>
__device__ __forceinline__ void write_scores(const Summary<Stats>& summary, const RowStatus& status,
                                             float scale, const Targets& targets, const Scores& out,
                                             int64_t row, TargetLogit&& target_logit) {
  const bool finite = status.active && !status.invalid && fabsf(summary.max_logit) < CUDART_INF_F;
  const float fill = status.active ? CUDART_NAN_F : 0.0f;
  const RowState state =
      finite ? summary.finish(scale, status.temperature) : RowState{fill, fill, fill, fill, fill};
  if (threadIdx.x % kWarp == 0) {
    if (out.state != nullptr) out.state[row] = state;
    if constexpr (Stats) {
      const bool all_masked =
          status.active && !status.invalid && summary.max_logit == -CUDART_INF_F;
      out.entropy[row] = state.entropy;
      if (out.sum_p_squared != nullptr) {
        out.sum_p_squared[row] = state.sum_p_squared;
        out.logsumexp[row] = all_masked
                                 ? -CUDART_INF_F
                                 : fmaf(state.max_logit, state.inverse_temperature, state.log_sum);
      }
    }
  }
#pragma unroll 1
  for (int64_t k = threadIdx.x % kWarp; k < targets.per_row; k += kWarp) {
    const int64_t id = target_id(targets, row, k);
    const bool scored = status.active && id != targets.ignore_index;
    const float z = scored && finite ? target_logit(k, id) : 0.0f;
    out.logprob[row * targets.per_row + k] = scored ? log_probability(z, state) : 0.0f;
  }
}

}  // namespace samebits::logprob
