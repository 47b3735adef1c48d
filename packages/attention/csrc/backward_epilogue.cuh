// The end of a work item in backward: dk and dv leave the consumers' registers.
#pragma once

#include "backward_share.cuh"
#include "samebits/convert.cuh"
#include "samebits/sm90/counter.cuh"

namespace samebits::attention {

template <typename T, int kHeadSize>
struct BackwardEpilogue {
  using Sums = typename Share<kHeadSize>::Sums;
  static constexpr int kChannels = Share<kHeadSize>::kChannels;

  const Share<kHeadSize> share;
  const Backward& call;
  const ItemInfo item;

  __device__ __forceinline__ int64_t head_row(int key) const {
    return item.head_row + int64_t{key} * call.problem.kv_heads;
  }

  // Calls `body(address, i)` for each four of a thread's sums that belong to a real key: i, i + 1,
  // i + 4 and i + 5. `which` is 0 for dk and 1 for dv.
  template <typename Body>
  __device__ __forceinline__ void for_each_partial(int which, Body&& body) const {
    unrolled<2>([&](int half) {
      const int key = share.thread_key(half);
      float* row = call.workspace.dkv_sums + (head_row(key) * 2 + which) * kHeadSize;
      auto* mine = reinterpret_cast<float4*>(row + share.first_channel()) + threadIdx.x % 4;
      if (key < item.keys) {
        unrolled<kChannels / 16>([&](int j) { body(mine + 4 * j, 8 * j + 2 * half); });
      }
    });
  }

  __device__ __forceinline__ void add_partial(Sums& x, int which) const {
    for_each_partial(which, [&](const float4* address, int i) {
      const float4 sum = __ldcg(address);
      x[i] += sum.x, x[i + 1] += sum.y, x[i + 4] += sum.z, x[i + 5] += sum.w;
    });
  }

  __device__ __forceinline__ void store_partial(const Sums& x, int which) const {
    for_each_partial(which, [&](float4* address, int i) {
      __stcg(address, make_float4(x[i], x[i + 1], x[i + 4], x[i + 5]));
    });
  }

  // Neighbouring lanes swap a word, so that a row's four lanes write a whole 32-byte sector.
  __device__ __forceinline__ void store_gradient(const Sums& x, float factor,
                                                 void* gradient) const {
    const int lane = threadIdx.x % 4;
    const bool odd = lane % 2;
    unrolled<2>([&](int half) {
      const int key = share.thread_key(half);
      T* row = static_cast<T*>(gradient) + head_row(key) * kHeadSize + share.first_channel();
      auto* mine = reinterpret_cast<uint2*>(row) + lane / 2 + odd * 2;
      unrolled<kChannels / 16>([&](int j) {
        const float* at = &x[8 * j + 2 * half];
        const float four[] = {at[0] * factor, at[1] * factor, at[4] * factor, at[5] * factor};
        const uint32_t left = pack<T>(four), right = pack<T>(four + 2);
        const uint32_t other = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
        if (key < item.keys) mine[4 * j] = odd ? uint2{other, right} : uint2{left, other};
      });
    });
  }

  // Adds the earlier chunks' dk and dv, then rounds the sums or passes them on.
  __device__ __forceinline__ void finish(Sums& dk, Sums& dv) const {
    if (item.turn > 0) {
      sm90::counter_wait(item.counter, item.turn * kBackwardConsumerWarps);
      add_partial(dk, 0);
      add_partial(dv, 1);
    }
    __syncwarp();
    if (sm90::warp_uniform(item.last)) {
      store_gradient(dk, call.problem.scale, call.grad_k);
      store_gradient(dv, 1, call.grad_v);
    } else {
      store_partial(dk, 0);
      store_partial(dv, 1);
      __syncwarp();
      if (sm90::elect_one()) sm90::counter_increment(item.counter);
    }
    __syncwarp();
  }
};

}  // namespace samebits::attention
