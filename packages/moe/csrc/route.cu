#include "scores.cuh"

namespace samebits::moe {
namespace {

constexpr int kRouteWarps = 4;  // one for each of an SM's schedulers

struct Groups {
  static constexpr int kShift = 20;  // enough for an exact quotient of numbers up to 1024
  int size, reciprocal, log2_lanes = 0;

  Groups(int experts, int count) : size(experts / count), reciprocal(ceil_div(1 << kShift, size)) {
    while (count << log2_lanes + 1 <= kWarp) ++log2_lanes;
  }

  __device__ __forceinline__ int of(int expert) const { return expert * reciprocal >> kShift; }
};

// Ranks are integers in the order of their floats, with NaN on top. These two are below -inf's.
constexpr int kTaken = INT_MIN, kOutsideTopGroups = INT_MIN + 1;

__device__ __forceinline__ int flip_negative(int bits) { return bits < 0 ? bits ^ INT_MAX : bits; }

__device__ __forceinline__ int rank_of(float key) {
  return key != key ? INT_MAX : flip_negative(__float_as_int(key + 0.0f));
}

__device__ __forceinline__ float key_of(int rank) { return __int_as_float(flip_negative(rank)); }

// Lowers the ranks outside the best groups. A few neighbouring lanes score each group.
template <int N>
__device__ __forceinline__ void keep_top_groups(const Selection& selection, const Groups& groups,
                                                int (&ranks)[N]) {
  __shared__ int by_warp[kRouteWarps][N * kWarp];
  int* all = by_warp[threadIdx.x / kWarp];
  unrolled<N>([&](int i) { all[expert_of(i)] = ranks[i]; });
  __syncwarp();
  const int lanes = 1 << groups.log2_lanes, group = lane_index() >> groups.log2_lanes;
  int first = kTaken, second = kTaken;
  if (group < selection.groups) {
#pragma unroll 4
    for (int at = lane_index() & lanes - 1; at < groups.size; at += lanes) {
      const int rank = all[group * groups.size + at];
      second = max(second, min(first, rank)), first = max(first, rank);
    }
  }
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
    const int other = __shfl_xor_sync(kAllLanes, first, distance);
    second = max(max(second, __shfl_xor_sync(kAllLanes, second, distance)), min(first, other));
    first = max(first, other);
  }
  const int own = selection.group_max ? first : rank_of(key_of(first) + key_of(second));
  int ahead = 0;
#pragma unroll 4
  for (int g = 0; g < selection.groups; ++g) {
    const int other = __shfl_sync(kAllLanes, own, g << groups.log2_lanes);
    ahead += other > own || (other == own && g < group);
  }
  const unsigned kept = __ballot_sync(kAllLanes, ahead < selection.top_groups);
  unrolled<N>([&](int i) {
    const unsigned scorer = groups.of(expert_of(i)) << groups.log2_lanes;
    if (!(kept >> scorer % kWarp & 1)) ranks[i] = min(ranks[i], kOutsideTopGroups);
  });
}

// Lane j gets the expert with the j-th highest rank, and the lanes from k on get -1.
template <int N>
__device__ __forceinline__ int take_top(int k, int (&ranks)[N]) {
  int own = -1;
#pragma unroll 1
  for (int j = 0; j < k; ++j) {
    int best = kTaken, candidate = INT_MAX;
    unrolled<N>([&](int i) { best = max(best, ranks[i]); });
    best = __reduce_max_sync(kAllLanes, best);
    unrolled<N>([&](int i) { candidate = min(candidate, ranks[i] == best ? i : N); });
    const int winner = __reduce_min_sync(kAllLanes, expert_of(candidate));
    unrolled<N>([&](int i) { ranks[i] = expert_of(i) == winner ? kTaken : ranks[i]; });
    if (lane_index() == j) own = winner;
  }
  return own;
}

// Grid: a warp for each token. A lane holds N of its experts, and then one of its choices.
template <int N>
__global__ void __launch_bounds__(kRouteWarps* kWarp)
    route_kernel(Rows logits, Rows bias, Rows replay, Rows weights, int64_t* experts,
                 Scoring scoring, Selection selection, Groups groups) {
  const int64_t token = warp_index();
  if (token >= logits.count) return;
  const int lane = lane_index(), count = logits.width, k = selection.k;
  const bool selects_by_score = !replay.data && (bias.data || selection.groups > 1);
  if (bias.data) {  // else its miss would follow that of the logits
    with_row(bias, 0, [&](auto* start) { prefetch_to_l2(start + min(lane * N, count - 1)); });
  }

  float keys[N];
  load_experts(logits, token, -CUDART_INF_F, keys);
  Softmax softmax{};
  if (!scoring.sigmoid && (selects_by_score || !scoring.normalize)) softmax.fit(keys);

  int64_t expert = -1;
  if (replay.data) {
    if (lane < k) expert = load_integer(replay, token, lane);
  } else {
    if (selects_by_score) {
      float biases[N] = {};
      if (bias.data) load_experts(bias, 0, 0.0f, biases);
      if (scoring.sigmoid) {
        unrolled<N>([&](int i) { keys[i] = sigmoid(keys[i]) + biases[i]; });
      } else {
        unrolled<N>([&](int i) { keys[i] = softmax(keys[i]) + biases[i]; });
      }
    }
    int ranks[N];
    unrolled<N>([&](int i) { ranks[i] = expert_of(i) < count ? rank_of(keys[i]) : kTaken; });
    if (selection.groups > 1) keep_top_groups(selection, groups, ranks);
    expert = take_top(k, ranks);
  }

  const bool valid = expert >= 0 && expert < count;
  const Weight weight(scoring, softmax, load_float(logits, token, valid ? expert : 0), valid);
  if (lane >= k) return;
  store_float(weights, token, lane, weight.share * scoring.scale);
  experts[token * k + lane] = expert;
}

// Grid: a warp for each token. Lane j finds choice j's term, and its expert's lane adds it.
template <int N>
__global__ void __launch_bounds__(kRouteWarps* kWarp)
    route_backward_kernel(Rows logits, Rows experts, Rows upstream, Rows grad_logits,
                          Scoring scoring) {
  const int64_t token = warp_index();
  if (token >= logits.count) return;
  const int lane = lane_index(), count = logits.width, k = experts.width;
  const int64_t id = lane < k ? load_integer(experts, token, lane) : -1;
  const bool valid = id >= 0 && id < count;
  const int expert = valid ? id : -1;
  const float grad_share = valid ? load_float(upstream, token, lane) * scoring.scale : 0.0f;

  float values[N] = {};
  Softmax softmax{};
  if (weighs_by_all_experts(scoring)) {
    load_experts(logits, token, -CUDART_INF_F, values);
    softmax.fit(values);
  }
  const Weight weight(scoring, softmax, load_float(logits, token, max(expert, 0)), valid);
  const float mean = warp_tree_sum(grad_share * weight.share) + 0.0f;
  float term = (scoring.normalize ? grad_share - mean : grad_share) * weight.share;
  if (scoring.sigmoid) term *= 1.0f - weight.score;

  if (weighs_by_all_experts(scoring)) {
    unrolled<N>([&](int i) { values[i] = mean == 0.0f ? 0.0f : softmax(values[i]) * -mean; });
  }
#pragma unroll 1
  for (int j = 0; j < k; ++j) {
    const int target = __shfl_sync(kAllLanes, expert, j);
    const float addend = __shfl_sync(kAllLanes, term, j);
    unrolled<N>(
        [&](int i) { values[i] = expert_of(i) == target ? values[i] + addend : values[i]; });
  }
  with_row(grad_logits, token, [&](auto* start) {
    unrolled<N>([&](int i) {
      if (expert_of(i) < count) start[expert_of(i)] = values[i];
    });
  });
}

Grid warp_for_each_token(const Rows& logits) {
  return {ceil_div(logits.count, kRouteWarps), kRouteWarps * kWarp};
}

}  // namespace

void route(const Rows& logits, const Rows& bias, const Rows& replay, const Rows& weights,
           int64_t* experts, const Scoring& scoring, const Selection& selection, Stream stream) {
  with_experts_per_lane(logits.width, [&](auto per_lane) {
    launch(route_kernel<per_lane>, warp_for_each_token(logits), stream, logits, bias, replay,
           weights, experts, scoring, selection, Groups(logits.width, selection.groups));
  });
}

void route_backward(const Rows& logits, const Rows& experts, const Rows& upstream,
                    const Rows& grad_logits, const Scoring& scoring, Stream stream) {
  with_experts_per_lane(logits.width, [&](auto per_lane) {
    launch(route_backward_kernel<per_lane>, warp_for_each_token(logits), stream, logits, experts,
           upstream, grad_logits, scoring);
  });
}

}  // namespace samebits::moe
