// The gradients of q, k, g and beta or b, from the states and state gradients that the scans saved.
//
// Grid: one persistent CTA for each SM. A CTA takes one chunk of one key head at a time, and goes
// through its value heads in order, so that their sum needs no atomics.
//
// Warpgroups 0 and 1, the consumers: each computes the gradients of 64 key channels.
// Warpgroup 2, the producer: loads the next chunk, and handles what each row has one value of.
//
// With S the state before the chunk, and dS the gradient of the state after it:
//
//   grad_a_qk = grad_output v_new^T        grad_a_kk = -grad_residual v_new^T
//   grad_q = grad_output S^T + ...         grad_k_erase = -grad_residual S^T + ...
//   grad_k_write = v_new dS^T + ...
//
// The remaining terms come through a_qk and a_kk. Here a_kk is k_erase . k_write, not its negative.
#include <algorithm>

#include "dispatch.cuh"
#include "dqkg_channel_gate.cuh"
#include "dqkg_producer.cuh"
#include "dqkg_scalar_gate.cuh"

namespace samebits::linattn {
namespace {

constexpr int kThreads = kConsumerThreads + kWarpgroupThreads;

// Consumer 0 adds the gradient of q to those of the group's earlier value heads, and consumer 1
// that of k. After the last head, each goes back through the norm and stores the result.
template <typename T>
__device__ __forceinline__ void reduce_and_store_rows(DqkgStorage& smem, int stage,
                                                      const Call& call, const DqkgParams& grads,
                                                      const HeadChunk& item) {
  const int consumer = warpgroup_index();
  SmemTile* tiles = consumer ? smem.k_tiles[stage] : smem.q_tiles[stage];
  const TokenTensor &x = consumer ? call.k : call.q, &out = consumer ? grads.k : grads.q;
  if (!call.normalize && call.sizes.heads == call.sizes.key_heads) {
    const Chunk chunk{item.chunk.batch, item.chunk.token, 0, item.chunk.count};
    store_rows(tiles[0], out, chunk, item.head, 0, call.sizes.key_dim);
    store_rows(tiles[1], out, chunk, item.head, kTileWidth, call.sizes.key_dim);
    return;
  }
  float4* sums =
      reinterpret_cast<float4*>(grads.group_sums) + blockIdx.x * (kGroupSums / 4) + thread_index();
  const auto sum_at = [&](int i, int p) {
    return sums + (i * kHeadTiles + p) * 2 * kConsumerThreads;
  };
  const bool last_in_group = warp_uniform(item.heads_left == 0);
  const auto width = [&](int i) {
    return thread_row(i) < item.chunk.count ? call.sizes.key_dim : 0;
  };
  const auto row_of = [&](const TokenTensor& y, int i) {
    return new_row(y, item.chunk, item.key_head, thread_row(i));
  };
  AccFragment grad[kRowsPerThread][kHeadTiles], unit[kRowsPerThread][kHeadTiles];
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    load_row<T>(unit[i], row_of(x, i), last_in_group && call.normalize ? width(i) : 0);
#pragma unroll
    for (int p = 0; p < kHeadTiles; ++p) grad[i][p] = upcast<T>(thread_vector(tiles[p], i));
  }
  if (!item.first_in_group) {
#pragma unroll
    for (int at = 0; at < kRowsPerThread * kHeadTiles; ++at) {
      const float4* sum = sum_at(at / kHeadTiles, at % kHeadTiles);
      AccFragment& total = grad[at / kHeadTiles][at % kHeadTiles];
      total = total + concat(sum[0], sum[kConsumerThreads]);
    }
  }
  if (!last_in_group) {
#pragma unroll
    for (int at = 0; at < kRowsPerThread * kHeadTiles; ++at) {
      float4* sum = sum_at(at / kHeadTiles, at % kHeadTiles);
      const float* x = grad[at / kHeadTiles][at % kHeadTiles].x;
      sum[0] = {x[0], x[1], x[2], x[3]}, sum[kConsumerThreads] = {x[4], x[5], x[6], x[7]};
    }
    return;
  }
  if (call.normalize) {
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) norm_backward(grad[i], unit[i]);
  }
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) store_row<T>(grad[i], row_of(out, i), width(i));
}

template <typename T, Rule kRule>
__device__ __forceinline__ void consume(DqkgStorage& smem, uint32_t iteration, const Call& call,
                                        const DqkgParams& grads) {
  const int consumer = warpgroup_index(), stage = iteration % 2;
  const HeadChunk& item = smem.item(iteration);
  RawGates gates;
  if constexpr (kRule != Rule::kGdn) gates.load(call, item);

  AccTile grad_a, a_undecayed;
  GradTiles grad;
  const SmemTile* upstream = consumer ? smem.grad_residual : smem.grad_output;
  const SmemTile* later_rows = consumer ? smem.k_tiles[stage] : smem.q_tiles[stage];
  warpgroup_arrive();
#pragma unroll
  for (int p = 0; p < kHeadTiles; ++p) {
    const auto state = smem.state.tile(p, consumer), grad_state = smem.grad_state.tile(p, consumer);
    const auto v_new = smem.v_new.tile(p);
    warpgroup_gemm<T, Major::K, Major::MN>(grad_a, upstream[p], v_new, p > 0);
    warpgroup_gemm<T, Major::MN, Major::K>(grad.query, state, smem.grad_output[p], p > 0);
    warpgroup_gemm<T, Major::MN, Major::K>(grad.k_erase, state, smem.grad_residual[p], p > 0);
    warpgroup_gemm<T, Major::MN, Major::MN>(grad.k_write, grad_state, v_new, p > 0);
    if constexpr (kRule == Rule::kGdn) {
      warpgroup_gemm<T, Major::K, Major::K>(a_undecayed, later_rows[p], smem.k_tiles[stage][p],
                                            p > 0);
    }
  }
  warpgroup_commit_batch();
  const float2 dots = state_dots<T>(smem.state, consumer, [&](int b) {
    return smem.grad_state.tile(b / 4, consumer).load_transposed(b % 4, warp());
  });
  warpgroup_wait<0>(grad_a, grad.query, grad.k_erase, grad.k_write);
  if constexpr (kRule == Rule::kGdn) warpgroup_fence_operand(a_undecayed);
  smem.operands_free.arrive();

  const ConsumerView view{item.chunk,
                          smem.rows[stage],
                          smem.q_tiles[stage][consumer],
                          smem.k_tiles[stage][consumer],
                          smem.grad_a_qk,
                          smem.grad_a_kk,
                          smem.grad_a_qk_diagonal};
  store_intra_gradients(view, consumer,
                        intra_gradients<T, kRule>(view, smem.grad_gates[stage], consumer, grad_a,
                                                  a_undecayed, call.scale));
  fence_proxy_async();
  consumers_sync();
  if constexpr (kRule == Rule::kGdn) {
    scalar_gate_gradients<T>(view, smem.grad_gates[stage], grad, dots, call.scale, [] {});
  } else {
    RowDecays decays{smem};
    decays.set(gates, call, item);
    channel_gate_gradients<T, kRule>({view, item}, grad, decays, dots, call, grads);
  }
  consumers_sync();
  reduce_and_store_rows<T>(smem, stage, call, grads, item);
}

template <typename T, Rule kRule>
__global__ void __launch_bounds__(kThreads, 1)
    dqkg_kernel(const __grid_constant__ Call call, const __grid_constant__ DqkgParams grads,
                int groups) {
  constexpr int kRegisters = 168, kConsumerRegisters = kRule == Rule::kGdn ? 224 : 232;
  constexpr int kProducerRegisters = 3 * kRegisters - 2 * kConsumerRegisters;
  DqkgStorage& smem = shared_storage<DqkgStorage>();
  if (thread_index() == 0) smem.loaded.init(kThreads), smem.operands_free.init(kConsumerThreads);
  smem.state.clear(kThreads), smem.grad_state.clear(kThreads), smem.v_new.clear(kThreads);
  fence_proxy_async();
  __syncthreads();
  if (warpgroup_index() == kHeadTiles) {
    warpgroup_reg_realloc<kRegisters, kProducerRegisters>();
    produce<T, kRule>(smem, call, grads, groups);
  } else {
    warpgroup_reg_realloc<kRegisters, kConsumerRegisters>();
    for (uint32_t iteration = 0;; ++iteration) {
      smem.sync_on_load(iteration);
      if (warp_uniform(smem.item(iteration).chunk.count) == 0) break;
      consume<T, kRule>(smem, iteration, call, grads);
    }
  }
}

}  // namespace

void backward_dqkg(const Call& call, const DqkgParams& grads, Stream stream) {
  const Sizes& sizes = call.sizes;
  const int64_t chunks = call.offsets.data
                             ? (sizes.tokens + int64_t{kChunk - 1} * sizes.sequences) / kChunk
                             : sizes.batch * ceil_div(sizes.tokens, kChunk);
  const int64_t count = chunks * sizes.key_heads;
  if (count == 0 || sizes.sequences == 0) return;
  if (count > INT_MAX / 2) throw std::length_error("samebits: more than 2^30 chunks in a call");
  const Grid grid{std::min<int64_t>(count, grads.max_ctas), kThreads, sizeof(DqkgStorage)};
  with_type_and_rule(call, [&](auto type, auto rule) {
    launch(dqkg_kernel<decltype(type), decltype(rule)::value>, grid, stream, call, grads,
           static_cast<int>(count));
  });
}

}  // namespace samebits::linattn
