// GDN's backward scan and dqkg.cu in one kernel, with the bits of those two. The state's gradient
// never leaves the SM, and v_new is recomputed from the saved state.
//
// Grid: one CTA for each sequence and value head. Those that share a key head form a cluster.
//
// Warpgroups 0 and 1, the consumers: each keeps 64 rows of the state's gradient in registers, and
// goes from the last chunk to the first.
// Warpgroup 2, the producer: stores the gradients of the step before, and prepares the next chunk.
#include "fused_backward_consumer.cuh"
#include "fused_backward_producer.cuh"

namespace samebits::linattn {
namespace {

constexpr int kThreads = kConsumerThreads + kWarpgroupThreads;

__device__ __forceinline__ FusedWork find_work(const Call& call, const FusedBackwardParams& grads,
                                               int group) {
  const int heads = call.sizes.heads, number = blockIdx.x / heads, head = blockIdx.x % heads;
  const Sequence sequence = get_sequence(call, Cache{}, number);
  const int chunks = (sequence.length + kChunk - 1) / kChunk;
  const int64_t last = first_chunk(call, number) + int64_t{chunks} - 1;
  const auto origin = [&](const TokenTensor& x, int head) {
    return head_origin(x, sequence.batch, head, sequence.start + sequence.length);
  };
  return {sequence,
          head,
          head / group,
          group,
          chunks,
          grads.states + (last * heads + head) * kStateBytes,
          int64_t{heads} * kStateBytes,
          origin(call.q, head / group),
          origin(call.k, head / group),
          origin(call.v, head),
          origin(grads.grad_output, head),
          grads.v};
}

FusedDescriptors describe(const Call& call, const FusedBackwardParams& grads, Stream stream) {
  const Sizes& sizes = call.sizes;
  const auto result = [&](const TokenTensor& x, int heads) {
    const int64_t width = int64_t{heads} * kMaxHeadDim;
    return make_tma_descriptor(
        {x.data, sizes.tokens, width, width, sizes.batch, sizes.tokens * width}, kChunk);
  };
  return {describe_inputs(call, call.v, stream), describe_input(grads.grad_output, kMaxHeadDim),
          result(grads.q, sizes.key_heads), result(grads.k, sizes.key_heads),
          result(grads.v, sizes.heads)};
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
    fused_backward_kernel(const __grid_constant__ Call call,
                          const __grid_constant__ FusedBackwardParams grads,
                          const __grid_constant__ FusedDescriptors descriptors, int group) {
  constexpr int kRegisters = 168, kConsumerRegisters = 208;
  constexpr int kProducerRegisters = 3 * kRegisters - 2 * kConsumerRegisters;
  FusedStorage& smem = shared_storage<FusedStorage>();
  if (thread_index() == 0) {
    smem.work = find_work(call, grads, group);
    for (Mbarrier& barrier : smem.stage_full) barrier.init(kWarpgroupThreads);
    for (Mbarrier& barrier : smem.stage_done) barrier.init(kConsumerThreads);
    smem.keys_loaded.init(1), smem.operands_loaded.init(1);
    smem.group_ready.init(group), smem.group_read.init(group);
    fence_barrier_init();
  }
  for (KeyStage<Rule::kGdn>& stage : smem.stages) clear<kThreads>(stage);
  fence_proxy_async();
  cluster_sync();
  // No CTA may exit while another reads its tiles. The mbarriers ensure that too, but racecheck
  // asks for the cluster's barrier.
  const auto wait_for_cluster = [group] {
    if (group > 1) cluster_sync();
  };
  if (warp_uniform(thread_index() >= kConsumerThreads)) {
    warpgroup_reg_realloc<kRegisters, kProducerRegisters>();
    produce_fused<T>(smem, call, grads, descriptors);
    wait_for_cluster();
  } else {
    warpgroup_reg_realloc<kRegisters, kConsumerRegisters>();
    consume_fused<T>(smem, call, grads, descriptors);
    wait_for_cluster();
  }
}

}  // namespace

void fused_backward(const Call& call, const FusedBackwardParams& grads, Stream stream) {
  const Sizes& sizes = call.sizes;
  const int group = sizes.heads / sizes.key_heads;
  const Grid grid{int64_t{sizes.sequences} * sizes.heads, kThreads, sizeof(FusedStorage), group};
  const FusedDescriptors descriptors = describe(call, grads, stream);
  with_type(call, [&](auto type) {
    launch(fused_backward_kernel<decltype(type)>, grid, stream, call, grads, descriptors, group);
  });
}

int resident_fused_ctas(int device, int group) {
  const void* kernel = reinterpret_cast<const void*>(fused_backward_kernel<__nv_bfloat16>);
  check(cudaSetDevice(device));
  allow_shared_bytes(kernel, device, sizeof(FusedStorage));
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(group), 1, 1};
  const cudaLaunchConfig_t config{dim3(group), dim3(kThreads), sizeof(FusedStorage),
                                  nullptr,     &cluster,       1};
  int clusters;
  check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config));
  return clusters * group;
}

}  // namespace samebits::linattn
