// Backward's arithmetic between the products, on a thread's share of a tile of scores.
#pragma once

#include "backward_share.cuh"
#include "softmax.cuh"

namespace samebits::attention {

template <typename T, int kHeadSize>
struct BackwardScores {
  using Part = Share<kHeadSize>;
  using Scores = typename Part::Scores;
  using Fragments = typename Part::Fragments;
  static constexpr int kM = Part::kM, kScores = Part::kQueries / 2;

  const Part share;
  const Scales& scales;
  const ItemInfo& item;
  const StepInfo& step;
  const float (&lse)[kM], (&delta)[kM];

  // The lse or delta for a thread's i-th score.
  __device__ __forceinline__ float stat_of(const float (&stats)[kM], int i) const {
    const float* mine = &stats[share.first_query() + stat_index(Part::thread_column())];
    const float4 four = reinterpret_cast<const float4*>(mine)[i / 8 * 4];
    return i % 8 < 4 ? (i % 2 ? four.y : four.x) : (i % 2 ? four.w : four.z);
  }

  // A bit for each of a thread's scores, which is set if the query sees the key.
  struct Mask {
    uint32_t rows[2];
    __device__ __forceinline__ float apply(int i, float x, float hidden) const {
      return rows[i / 2 % 2] >> (i / 4 * 2 + i % 2) & 1 ? x : hidden;
    }
  };

  // The bits of a thread's queries before `query`.
  __device__ __forceinline__ uint32_t bits_before(int query) const {
    const int column = max(query - share.first_query() - Part::thread_column(), 0);
    return __funnelshift_lc(~0u, 0, column / 8 * 2 + min(column % 8, 2));
  }

  __device__ __forceinline__ Mask make_mask() const {
    Mask mask;
    unrolled<2>([&](int half) {
      const int key = share.thread_key(half);
      const uint32_t seen =
          bits_before(step.last_query + key + 1) & ~bits_before(step.first_query + key);
      mask.rows[half] = key < item.keys ? seen : 0;
    });
    return mask;
  }

  __device__ __forceinline__ void fill_hidden(Scores& scores, float value) const {
    const Mask mask = make_mask();
    unrolled<kScores>([&](int i) { scores[i] = mask.apply(i, scores[i], value); });
  }

  // Turns S into P.
  __device__ __forceinline__ void softmax(Scores& s) const {
    unrolled<kScores>(
        [&](int i) { s[i] = sm90::fast_exp2(fmaf(s[i], scales.to_logit, -stat_of(lse, i))); });
  }

  // Rounds P into `p`, and turns S into P times the soft cap's slope.
  __device__ __forceinline__ void capped_softmax(Scores& s, Fragments& p) const {
    const Mask mask = make_mask();
    float pair[2];
    unrolled<kScores>([&](int i) {
      const float tanh = tanh_of_scaled(mask.apply(i, s[i], 0) * scales.to_tanh);
      const float exponent = fmaf(tanh, scales.to_logit, -stat_of(lse, i));
      pair[i % 2] = sm90::fast_exp2(mask.apply(i, exponent, -INFINITY));
      s[i] = pair[i % 2] * fmaf(-tanh, tanh, 1);
      if (i % 2) p[i / 8].x[i / 2 % 4] = pack<T>(pair);
    });
  }

  // Turns dP into dS.
  __device__ __forceinline__ void softmax_gradient(Scores& dp, const Scores& p) const {
    unrolled<kScores>([&](int i) { dp[i] = p[i] * (dp[i] - stat_of(delta, i)); });
  }

  static __device__ __forceinline__ void round(const Scores& scores, Fragments& fragments) {
    unrolled<kScores / 2>([&](int i) { fragments[i / 4].x[i % 4] = pack<T>(&scores[2 * i]); });
  }
};

}  // namespace samebits::attention
