// The two warpgroups of backward's main kernel that compute. Scores are transposed, keys by
// queries, so that P and dS are in place to be the A operands of dv and dk.
//
//   S = k q'    P = exp2(S - lse)    dP = v upstream'    dS = P (dP - delta)
//   dv += P upstream    dk += dS q    dq = dS' k
#pragma once

#include "backward_epilogue.cuh"
#include "backward_scores.cuh"

namespace samebits::attention {

template <typename T, int kHeadSize, bool kCapped>
struct BackwardConsumer {
  using Storage = BackwardStorage<kHeadSize>;
  using Part = Share<kHeadSize>;
  using Scores = typename Part::Scores;
  using Fragments = typename Part::Fragments;
  using Sums = typename Part::Sums;
  using Dq = typename Part::Dq;
  using Major = sm90::Major;
  static constexpr int kM = Storage::kM, kN = Storage::kN, kK = sm90::kWgmmaK;
  static constexpr bool kSplitsChannels = Storage::kSplitsChannels;

  Storage& storage;
  const Backward& call;
  const Scales& scales;
  const Part share;

  static __device__ __forceinline__ void sync_consumers() {
    sm90::named_barrier_sync<kBackwardConsumers>(1);
  }

  // In dq's product, an infinite or NaN key would spoil the queries whose dS for it is 0. As a NaN
  // in v, it reaches only those that see it.
  __device__ __forceinline__ void move_bad_keys_to_v() const {
    constexpr uint32_t kExponents = std::is_same_v<T, __half> ? 0x7c007c00 : 0x7f807f80;
    constexpr uint32_t kSigns = 0x80008000, kNans = 0x7fff7fff;
    // An exponent of all ones carries into the sign.
    const auto carry = [](uint32_t x) { return (x & kExponents) + (kSigns - kExponents); };
    uint4* k = reinterpret_cast<uint4*>(&storage.k) + threadIdx.x;
    uint4* v = reinterpret_cast<uint4*>(&storage.v) + threadIdx.x;
    constexpr int kCount = sizeof(storage.k) / sizeof(uint4) / kBackwardConsumers;
    uint4 vectors[kCount];
    unrolled<kCount>([&](int i) { vectors[i] = k[i * kBackwardConsumers]; });
    unrolled<kCount>([&](int i) {
      const uint4 x = vectors[i];
      if ((carry(x.x) | carry(x.y) | carry(x.z) | carry(x.w)) & kSigns) {
        k[i * kBackwardConsumers] = {};
        v[i * kBackwardConsumers] = {kNans, kNans, kNans, kNans};
      }
    });
    sm90::fence_proxy_async();
    sync_consumers();
  }

  // S or dP.
  __device__ __forceinline__ void start_scores(Scores& scores, const BoxedTile<kN, kHeadSize>& a,
                                               const BoxedTile<kM, kHeadSize>& b) const {
    sm90::warpgroup_arrive(scores);
    unrolled<kHeadSize / kK>([&](int i) {
      sm90::wgmma<T, Major::K, Major::K>(scores, a.across(share.first_key(), i),
                                         b.across(share.first_query(), i), i > 0);
    });
    sm90::warpgroup_commit_batch();
  }

  // dv or dk, from P or dS in registers.
  __device__ __forceinline__ void start_sums(Sums& sums, Fragments& a,
                                             const BoxedTile<kM, kHeadSize>& b) const {
    sm90::warpgroup_arrive(sums, a);
    unrolled<kM / kK>([&](int i) { sm90::wgmma<T, Major::MN>(sums, a[i], b.down(0, i)); });
    sm90::warpgroup_commit_batch();
  }

  // The same from shared memory.
  __device__ __forceinline__ void start_sums(Sums& sums, const BoxedTile<kN, kM>& a,
                                             const BoxedTile<kM, kHeadSize>& b) const {
    sm90::warpgroup_arrive(sums);
    unrolled<kM / kK>([&](int i) {
      sm90::wgmma<T, Major::K, Major::MN>(sums, a.across(0, i), b.down(share.first_channel(), i));
    });
    sm90::warpgroup_commit_batch();
  }

  __device__ __forceinline__ void start_dq(Dq& dq, const BoxedTile<kN, kM>& ds) const {
    sm90::warpgroup_arrive(dq);
    unrolled<kN / kK>([&](int i) {
      sm90::wgmma<T, Major::MN, Major::MN>(dq, ds.down(share.first_dq_query(), i),
                                           storage.k.down(share.first_dq_channel(), i), i > 0);
    });
    sm90::warpgroup_commit_batch();
  }

  __device__ __forceinline__ void store_scores(BoxedTile<kN, kM>& tile,
                                               const Fragments& fragments) const {
    const int lane = threadIdx.x % kWarp;
    const int row = share.first_key() + (Part::thread_row() & ~15) + lane % 16;
    unrolled<Part::kQueries / kK>([&](int i) {
      const int vector = (share.first_query() / 8 + 2 * i + lane / 16) % 8;
      sm90::stmatrix<false>(&tile.boxes[i / 4][row][(vector ^ lane % 8) * 8], fragments[i]);
    });
  }

  // Hands dq to its writer.
  __device__ __forceinline__ void commit_dq(const Dq& dq, Slot slot) const {
    const int query = share.first_dq_query() + Part::thread_row();
    float* row = storage.dq(slot.stage()) + query * kHeadSize + share.first_dq_channel() +
                 Part::thread_column();
    unrolled<Part::kDqChannels / 4>([&](int i) {
      const int channel = i / 8 * 32 + swizzled_channel(query, i / 2 % 4 * 8);
      float* pair = row + i % 2 * 8 * kHeadSize + channel;
      *reinterpret_cast<float2*>(pair) = {dq[2 * i], dq[2 * i + 1]};
    });
    sm90::fence_proxy_async();
    storage.dq_pipeline.full[slot.stage()].arrive();
  }

  // Computes a step's P and dS. It calls `use_p` as soon as P is rounded.
  template <typename UseP>
  __device__ __forceinline__ void compute_scores(Fragments& p, Fragments& ds, const ItemInfo& item,
                                                 Slot slot, UseP&& use_p) const {
    const auto& tiles = storage.stages[slot.stage()];
    const StepInfo& step = storage.step_info(slot);
    const BackwardScores<T, kHeadSize> math{
        share, scales, item, step, storage.lse[slot.stage()], storage.delta[slot.stage()]};
    Scores s, dp;
    storage.q_pipeline.full[slot.stage()].wait(slot.phase());
    start_scores(s, storage.k, tiles.q);
    const bool masked = sm90::warp_uniform(step.masked);
    if constexpr (kCapped) {
      // Too few registers hold P, its product with the slope, and dP at once.
      sm90::warpgroup_wait<0>(s);
      math.capped_softmax(s, p);
      use_p();
      sm90::warpgroup_wait<0>(p);
    }
    start_scores(dp, storage.v, tiles.upstream);
    sm90::warpgroup_wait<0>(s, dp);
    if (masked) {
      if constexpr (!kCapped) math.fill_hidden(s, -INFINITY);
      math.fill_hidden(dp, 0);  // it may be NaN, which a P of 0 wouldn't remove
    }
    if constexpr (!kCapped) math.softmax(s);
    math.softmax_gradient(dp, s);
    math.round(dp, ds);
    if constexpr (!kCapped) {
      math.round(s, p);
      use_p();
    }
  }

  // Each warpgroup has half of the keys, but dq needs the dS of all. It runs a step late, so that
  // neither waits for the other, and one's products fill the time of the other's softmax.
  __device__ __forceinline__ void run_split_keys(Sums& dk, Sums& dv, const ItemInfo& item,
                                                 const Slot first, const Slot end) const {
    const auto start_late_dq = [&](Dq& dq, Slot slot) {
      storage.ds_full[slot.stage()].wait(slot.phase());
      start_dq(dq, storage.scores[slot.stage()]);
    };
    const auto finish_late_dq = [&](Dq& dq, Slot slot) {
      storage.dq_empty(slot.stage()).wait(slot.phase() ^ 1);
      sm90::warpgroup_wait<0>(dq);
      commit_dq(dq, slot);
    };

    Slot slot = first;
#pragma unroll 1
    do {
      const int stage = slot.stage();
      const auto& tiles = storage.stages[stage];
      Fragments p, ds;
      compute_scores(p, ds, item, slot, [&] { start_sums(dv, p, tiles.upstream); });
      start_sums(dk, ds, tiles.q);
      storage.dq_pipeline.full[stage].wait(slot.phase() ^ 1);  // the tile's last dS has been read
      store_scores(storage.scores[stage], ds);
      sm90::fence_proxy_async();
      storage.ds_full[stage].arrive();
      if (slot.count == first.count) {
        sm90::warpgroup_wait<0>(dk, ds, dv, p);
        storage.q_pipeline.empty[stage].arrive();
      } else {
        Dq dq;
        start_late_dq(dq, slot.previous());
        sm90::warpgroup_wait<1>(dk, ds, dv, p);
        storage.q_pipeline.empty[stage].arrive();
        finish_late_dq(dq, slot.previous());
      }
    } while (++slot.count != end.count);
    Dq dq;
    start_late_dq(dq, end.previous());
    finish_late_dq(dq, end.previous());
  }

  // Each warpgroup has half of the queries' scores, and needs all of them for its channels.
  __device__ __forceinline__ void run_split_channels(Sums& dk, Sums& dv, const ItemInfo& item,
                                                     Slot slot, const Slot end) const {
    auto &p_tile = storage.scores[0], &ds_tile = storage.scores[1];
#pragma unroll 1
    do {
      const auto& tiles = storage.stages[slot.stage()];
      Fragments p, ds;
      Dq dq;
      compute_scores(p, ds, item, slot, [&] { store_scores(p_tile, p); });
      store_scores(ds_tile, ds);
      sm90::fence_proxy_async();
      sync_consumers();
      start_sums(dv, p_tile, tiles.upstream);
      start_sums(dk, ds_tile, tiles.q);
      start_dq(dq, ds_tile);
      sm90::warpgroup_wait<0>(dq, dk, dv);
      sync_consumers();  // dq overwrites the stage
      commit_dq(dq, slot);
    } while (++slot.count != end.count);
  }

  __device__ __forceinline__ void run() const {
    Slot slot{0};
    for (uint32_t items = 0;; ++items) {
      storage.kv_pipeline.full[0].wait(items & 1);
      const ItemInfo& item = storage.items[items % 2];
      const Slot end{slot.count + sm90::warp_uniform(item.steps)};
      if (end.count == slot.count) return;
      move_bad_keys_to_v();
      Sums dk = {}, dv = {};
      sm90::warpgroup_fence_operand(dk), sm90::warpgroup_fence_operand(dv);
      if constexpr (kSplitsChannels) {
        run_split_channels(dk, dv, item, slot, end);
      } else {
        run_split_keys(dk, dv, item, slot, end);
      }
      slot = end;
      storage.kv_pipeline.empty[0].arrive();
      BackwardEpilogue<T, kHeadSize>{share, call, item}.finish(dk, dv);
    }
  }
};

}  // namespace samebits::attention
