// Attention's forward kernel, for training, prefill and decode, paged or not.
#pragma once

#include <numeric>

#include "forward_consumer.cuh"
#include "forward_fold.cuh"
#include "forward_producer.cuh"

namespace samebits::attention::fwd {

constexpr int kLaunchRegisters = 168, kProducerRegisters = 40, kConsumerRegisters = 232;
constexpr int kFoldBlocksPerSm = 4;

// Grid: persistent CTAs, at most one for each SM. A work item is a tile of up to 128 queries with
// either all their keys, or one segment of them for `fold_kernel` to finish. In each CTA:
//   the first two warpgroups are consumers, which run the products and the softmax;
//   the last is the producer, which finds the items and loads them.
template <typename C>
__global__ void __launch_bounds__(kThreads, 1)
    forward_kernel(const __grid_constant__ Params params) {
  auto& storage = shared_storage<Storage<C>>();
  const int thread = threadIdx.x, warp = warp_uniform(thread / kWarp);
  if (thread < kWorkStages) storage.work_pipeline.init(thread, 1, kConsumerWarps + kValueWarps);
  if (thread < C::kStages) {
    storage.key_pipeline.init(thread, 1, kConsumerWarps);
    storage.value_pipeline.init(thread, 1, kConsumerWarps);
  }
  if (thread == kWarp) {
    storage.query_pipeline.init(0, 1, kConsumerWarps);
    storage.masked_values_loaded.init(1);
  }
  if (thread == 2 * kWarp) {
    tma_prefetch_descriptor(params.keys);
    tma_prefetch_descriptor(params.queries);
    tma_prefetch_descriptor(params.values);
  }
  launch_dependents();
  __syncthreads();

  if (warp >= kConsumerWarps) {
    warpgroup_reg_realloc<kLaunchRegisters, kProducerRegisters>();
    if (warp == kConsumerWarps) {
      schedule_and_load_keys(params, storage);
    } else {
      load_values(params, storage, /*issues=*/warp == kConsumerWarps + 1);
    }
  } else {
    warpgroup_reg_realloc<kLaunchRegisters, kConsumerRegisters>();
    Consumer<C>(params, storage, warp / kWarpgroupWarps).run();
  }
}

inline TmaDescriptor describe(const Heads& x, int head_size, int heads, int rows, int batches,
                              int box_heads, int box_rows) {
  using Size = cuuint64_t;
  return encode_tma_descriptor<4>(
      x.data, {Size(head_size), Size(heads), Size(std::max(rows, 1)), Size(std::max(batches, 1))},
      {Size(2 * x.head_stride), Size(2 * x.row_stride), Size(2 * x.batch_stride)}, box_heads,
      box_rows);
}

template <typename C>
void launch_config(const Forward& call, Stream stream) {
  const Problem& problem = call.problem;
  const Sequences& sequences = problem.sequences;
  const Plan& plan = call.plan;
  const bool paged = call.pages.table.data != nullptr;
  const int batches = sequences.packed ? 1 : sequences.count;
  check(cudaSetDevice(stream.device));  // making a descriptor needs a context

  Params params{call};
  params.scales = scales_of(problem);
  params.window = problem.window > 0 ? problem.window : kNoWindow;
  params.box_keys = paged ? std::gcd(call.pages.size, C::kTileKeys) : C::kTileKeys;
  params.head_groups = problem.heads / plan.tile_heads;
  params.groups_per_kv_head = params.head_groups / problem.kv_heads;
  params.token_magic = ((1 << 16) + plan.tile_heads - 1) / plan.tile_heads;
  params.queries = describe(problem.q, C::kHeadSize, problem.heads, sequences.query_rows, batches,
                            plan.tile_heads, plan.tile_tokens);
  const auto describe_keys = [&](const Heads& x) {
    return describe(x, C::kHeadSize, problem.kv_heads, paged ? call.pages.size : sequences.key_rows,
                    paged ? call.pages.count : batches, 1, params.box_keys);
  };
  params.keys = describe_keys(problem.k), params.values = describe_keys(problem.v);

  if (int* counter = call.workspace.next_item) {
    check(cudaMemsetAsync(counter, 0, sizeof(int), static_cast<cudaStream_t>(stream.handle)));
  }
  launch(forward_kernel<C>, {plan.ctas, kThreads, sizeof(Storage<C>)}, stream, params);
  if (call.workspace.slots > 0) {
    Grid grid{std::min<int64_t>(int64_t{sequences.count} * problem.heads,
                                plan.ctas * kFoldBlocksPerSm * 2),
              C::kHeadSize / 2};
    grid.starts_early = !(plan.variant & 4);
    launch(fold_kernel<typename C::T>, grid, stream, call);
  }
}

template <typename T>
void launch_forward(const Forward& call, Stream stream) {
  if constexpr (!std::is_same_v<T, __half>) {
    if (call.plan.variant & 1 && call.problem.head_size == 128)
      return launch_config<Config<T, 128, 1>>(call, stream);
    if (call.plan.variant & 1 && call.problem.head_size == 64)
      return launch_config<Config<T, 64, 1>>(call, stream);
  }
  switch (call.problem.head_size) {
    case 64:
      return launch_config<Config<T, 64>>(call, stream);
    case 128:
      return launch_config<Config<T, 128>>(call, stream);
    case 256:
      return launch_config<Config<T, 256>>(call, stream);
    default:
      throw std::invalid_argument("samebits: no attention kernel has this head size");
  }
}

}  // namespace samebits::attention::fwd
