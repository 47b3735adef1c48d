// Sampling reads the logits once, to reduce each group of 32 to its maximum and sum. Filters and
// the draw work on those, and read again only the few groups that matter: see
// sampling/reference.py.
#include "filter.cuh"
#include "samebits/architecture.cuh"
#include "samebits/launch.cuh"
#include "samebits/sm90/grid_dependency.cuh"

namespace samebits::logprob::sampling {
namespace {

constexpr int kSumThreads = 64;

// Grid: rows x tiles. Each thread sums one group.
template <typename T>
__global__ void __launch_bounds__(kSumThreads)
    sum_groups_kernel(Rows logits, FloatOption temperature, Group* groups, int groups_per_row,
                      unsigned tiles_per_row) {
#if __CUDA_ARCH__ >= 900
  sm90::launch_dependents();
#endif
  const int64_t row = blockIdx.x / tiles_per_row;
  const int id = blockIdx.x % tiles_per_row * kSumThreads + threadIdx.x;
  if (id >= groups_per_row) return;
  Packed<T, kGroup> raw;
  raw.load_window(row_start<const T>(logits, row), id * kGroup, static_cast<int>(logits.width),
                  masked_logit<T>());
  const float scale = float(kLog2e) / scoring_temperature(value_of(temperature, row));
  float z[kGroup];
  raw.to_floats(z);
  const MinMax range = group_min_max<T, false>(raw, z);
  Group group{fminf(range.max_logit, CUDART_INF_F), 0};
  if (fabsf(range.max_logit) < CUDART_INF_F) {
    const Shift shift = group_shift(range.max_logit, scale);
    const bool fast =
        shift.pivot == 0.0f && fmaf(range.min_logit, scale, shift.offset) >= kUnderflow;
    group.sum = kPackedMinMax<T, false> && __all_sync(__activemask(), fast)
                    ? group_sums<true>(z, scale, shift).fixed_exp
                    : group_sums<false>(z, scale, shift).fixed_exp;
  }
  groups[row * groups_per_row + id] = group;
}

// The smallest and largest of the groups' maxima. It also brings the groups into the L1 cache.
__device__ __forceinline__ MinMax range_of_maxima(const Group* groups, int count) {
  constexpr int kInFlight = 8;
  using Order = Keys<float>;
  __shared__ PerWarp<int> lows, highs;
  float low = CUDART_INF_F, high = -CUDART_INF_F;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kInFlight * kThreads) {
    unrolled<kInFlight>([&](int i) {
      const float max_logit = groups[min(first + i * kThreads, count - 1)].max_logit;
      low = fminf(low, max_logit), high = fmaxf(high, max_logit);
    });
  }
  lows.store(__reduce_min_sync(kAllLanes, Order::of(low)));
  highs.store(__reduce_max_sync(kAllLanes, Order::of(high)));
  __syncthreads();
  return {Order::value(__reduce_min_sync(kAllLanes, lows.load(INT_MAX))),
          Order::value(__reduce_max_sync(kAllLanes, highs.load(INT_MIN)))};
}

// A point below `total`, which is in one item's stretch of the running sum.
__device__ __forceinline__ int64_t point_in(int64_t total, double uniform) {
  return __double2ll_rz(uniform * static_cast<double>(total));
}

// Called by one warp. It narrows the search from a warp's share to a run of it, a group and a
// token.
template <typename T>
__device__ __forceinline__ int pick_token(const Row<T>& row, const Totals& totals, float cutoff,
                                          bool greedy, double2 uniform) {
  int64_t point = point_in(totals.weight(), uniform.x);
  int at = first_past(totals.weights.load(), point) * row.share();
  for (int run = row.share() / kWarp;; run = (run + kWarp - 1) / kWarp) {
    int64_t weight = 0;
#pragma unroll 1
    for (int i = 0; i < run; ++i) weight += row.weight(row.group(at + lane_id() * run + i), greedy);
    at += first_past(weight, point) * run;
    if (run == 1) break;
  }
  const int first = row.id(at) * kGroup;
  const float z = row.logit(first + lane_id());
  int64_t weight = token_weight(z, row.scale, group_shift(row.group(at).max_logit, row.scale));
  weight = greedy ? z == row.max_logit : z < cutoff ? 0 : weight;
  point = point_in(warp_sum(weight), uniform.y);
  return first + first_past(weight, point);
}

// Grid: one block a row. All warps find the cutoff, and add up the groups' weights. One then picks
// the token, while two others finish the log-sums before and after the filters.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    draw_kernel(Rows logits, Options options, Workspace workspace, Drawn out, int groups_per_row) {
  __shared__ Totals totals[2];  // of the whole row, and of what the filters keep
  __shared__ RowState states[2];
  const int64_t index = blockIdx.x;
  const int width = logits.width;
  Row<T> row{row_start<const T>(logits, index), width, workspace.groups + index * groups_per_row,
             nullptr, groups_per_row};
  // The options can be read early, since the first kernel waited for them and doesn't write them.
  const Settings settings(options, index, width);
  row.scale = float(kLog2e) / settings.temperature;
  __shared__ double2 uniform;
  if (threadIdx.x == 0) {
    const int64_t seed = value_of(options.seed, index),
                  position = value_of(options.position, index);
    uniform = settings.greedy ? double2{} : uniforms(seed, position);
  }
#if __CUDA_ARCH__ >= 900
  sm90::grid_dependency_wait();
#endif
  const MinMax maxima = range_of_maxima(row.groups, row.count);
  if (!settings.valid || !(fabsf(maxima.max_logit) < CUDART_INF_F)) {
    if (threadIdx.x != 0) return;
    out.tokens[index] = -1;
    out.logprob[index] = out.filtered_logprob[index] = out.cutoff[index] = CUDART_NAN_F;
    return;
  }
  row.max_logit = maxima.max_logit, row.shift = group_shift(row.max_logit, row.scale);
  totals[0].add_groups(row, settings.greedy);
  float cutoff = -CUDART_INF_F;
  if (settings.filters()) {
    int* ids = workspace.ids + index * groups_per_row;
    cutoff = filter(row, settings, maxima.min_logit, ids, totals[0], totals[1]);
  }

  int token = 0;
  float logit = 0.0f;
  if (warp_id() == 0) {
    token = pick_token(row, totals[settings.filters()], cutoff, settings.greedy, uniform);
    logit = row.logit(token);
  } else if (warp_id() <= 2) {
    const Summary<false> summary =
        totals[warp_id() == 2 && settings.filters()].summary(row.max_logit);
    const RowState state = summary.finish(row.scale, settings.temperature);
    if (lane_id() == 0) states[warp_id() - 1] = state;
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  out.tokens[index] = token, out.cutoff[index] = cutoff;
  out.logprob[index] = log_probability(logit, states[0]);
  out.filtered_logprob[index] = log_probability(logit, states[1]);
}

}  // namespace

void draw(const Rows& logits, const Options& options, const Workspace& workspace, const Drawn& out,
          Stream stream) {
  const int groups = ceil_div(logits.width, kGroup), tiles = ceil_div(groups, kSumThreads);
  with_float_type(logits.dtype, [&](auto element) {
    using T = decltype(element);
    launch(sum_groups_kernel<T>, {logits.count * tiles, kSumThreads}, stream, logits,
           options.temperature, workspace.groups, groups, static_cast<unsigned>(tiles));
    Grid grid{logits.count, kThreads};
    grid.starts_early = is_compiled_for_sm90(draw_kernel<T>, stream.device);
    launch(draw_kernel<T>, grid, stream, logits, options, workspace, out, groups);
  });
}

}  // namespace samebits::logprob::sampling
