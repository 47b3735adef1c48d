// Attention for training, prefill, and calls that mix prefill with decode, paged or not.
#include <numeric>

#include "dispatch.cuh"
#include "prefill_consumer.cuh"
#include "prefill_fold.cuh"
#include "prefill_producer.cuh"

namespace samebits::attention::prefill {

constexpr int kFoldBlocksPerSm = 8;

// Grid: persistent CTAs, at most one for each SM. A work item is a tile of up to 192 queries with
// either all their keys, or one segment of them for `fold_kernel` to finish. In each CTA:
//   the first warpgroups are consumers, which run the products and the softmax;
//   the last is the producer, which finds the items and loads them.
template <typename C>
__global__ void __launch_bounds__(C::kThreads, 1)
    prefill_kernel(const __grid_constant__ Params params) {
  auto& storage = shared_storage<Storage<C>>();
  const int thread = threadIdx.x, warp = warp_uniform(thread / kWarp);
  if (thread < kWorkStages) storage.work_pipeline.init(thread, 1, C::kThreads - kWarp);
  if (thread < C::kStages) {
    storage.key_pipeline.init(thread, 1, C::kConsumerWarps);
    storage.value_pipeline.init(thread, 1, C::kConsumerWarps);
  }
  if (thread == kWarp) {
    storage.query_pipeline.init(0, 1, C::kConsumerWarps * kWarp);
    storage.masked_values_loaded.init(1);
  }
  if (thread == 2 * kWarp) {
    tma_prefetch_descriptor(params.keys);
    tma_prefetch_descriptor(params.queries);
    tma_prefetch_descriptor(params.values);
  }
  launch_dependents();
  __syncthreads();

  if (warp >= C::kConsumerWarps) {
    warpgroup_reg_realloc<C::kLaunchRegisters, C::kProducerRegisters>();
    if (warp == C::kConsumerWarps) {
      schedule_and_load_keys(params, storage);
    } else {
      load_values(params, storage, /*issues=*/warp == C::kConsumerWarps + 1);
    }
  } else {
    warpgroup_reg_realloc<C::kLaunchRegisters, C::kConsumerRegisters>();
    Consumer<C>(params, storage, warp / kWarpgroupWarps).run();
  }
}

// Its coordinates are (channel, head, row, batch or page).
inline TmaDescriptor describe(const Heads& x, int head_size, int heads, int rows, int batches,
                              int box_heads, int box_rows) {
  using Size = cuuint64_t;
  return encode_tma_descriptor<4>(
      x.data, {Size(head_size), Size(heads), Size(rows), Size(batches)},
      {Size(2 * x.head_stride), Size(2 * x.row_stride), Size(2 * x.batch_stride)}, box_heads,
      box_rows);
}

template <typename C>
void launch_config(const Forward& call, const PrefillPlan& plan, const Workspace& workspace,
                   Stream stream) {
  const Problem& problem = call.problem;
  const Sequences& sequences = problem.sequences;
  const bool paged = call.pages.table.data != nullptr;
  const int batches = sequences.packed ? 1 : sequences.count;
  check(cudaSetDevice(stream.device));  // making a descriptor needs a context

  Params params{call, plan, workspace};
  params.scales = scales_of(problem);
  params.window = problem.window > 0 ? problem.window : kNoWindow;
  params.box_keys = paged ? std::gcd(call.pages.size, C::kTileKeys) : C::kTileKeys;
  params.head_groups = problem.heads / plan.tile_heads;
  params.groups_per_kv_head = params.head_groups / problem.kv_heads;
  params.token_magic = ((1 << 16) + plan.tile_heads - 1) / plan.tile_heads;
  params.queries = describe(problem.q, C::kHeadSize, problem.heads, sequences.query_rows, batches,
                            plan.tile_heads, plan.tile_tokens);
  const KeyShape shape = key_shape(call);
  const auto describe_keys = [&](const Heads& x) {
    return describe(x, C::kHeadSize, problem.kv_heads, shape.rows, shape.batches, 1,
                    params.box_keys);
  };
  params.keys = describe_keys(problem.k), params.values = describe_keys(problem.v);

  if (int* counter = workspace.next_item) {
    check(cudaMemsetAsync(counter, 0, sizeof(int), static_cast<cudaStream_t>(stream.handle)));
  }
  launch(prefill_kernel<C>, {plan.ctas, C::kThreads, sizeof(Storage<C>)}, stream, params);
  if (workspace.slots > 0) {
    Grid grid{
        std::min<int64_t>(int64_t{sequences.count} * problem.heads, plan.ctas * kFoldBlocksPerSm),
        C::kHeadSize / 2};
    grid.starts_early = true;
    launch(fold_kernel<typename C::T>, grid, stream, call, workspace);
  }
}

}  // namespace samebits::attention::prefill

namespace samebits::attention {

void launch_prefill(const Forward& call, const PrefillPlan& plan, const Workspace& workspace,
                    Stream stream) {
  with_type_and_size(call.problem, [&](auto element, auto size) {
    prefill::launch_config<prefill::Config<decltype(element), size()>>(call, plan, workspace,
                                                                       stream);
  });
}

}  // namespace samebits::attention
