// Attention's backward: five products for each tile of scores, in one persistent kernel.
#include "backward_consumer.cuh"
#include "backward_producer.cuh"
#include "backward_rows.cuh"

namespace samebits::attention {
namespace {

constexpr int kThreads = 3 * sm90::kWarpgroupThreads;
constexpr int kLaunchRegisters = 168, kConsumerRegisters = 232, kProducerRegisters = 40;

// Grid: a CTA for each SM, which draws work items until none is left. Its first two warpgroups are
// the consumers. In the third, one warp is the producer and two write dq.
template <typename T, int kHeadSize, bool kCapped>
__global__ void __launch_bounds__(kThreads, 1)
    ordered_backward_kernel(const __grid_constant__ Backward call,
                            const __grid_constant__ BackwardDescriptors descriptors,
                            const __grid_constant__ Scales scales) {
  using Storage = BackwardStorage<kHeadSize>;
  auto& storage = sm90::shared_storage<Storage>();
  if (threadIdx.x == 0) storage.kv_pipeline.init(0, 1, kBackwardConsumers);
  if (threadIdx.x < kBackwardStages) {
    const int releases = Storage::kSplitsChannels ? 1 : kBackwardConsumers;
    storage.q_pipeline.init(threadIdx.x, 1 + kWarp, releases);
    storage.ds_full[threadIdx.x].init(kBackwardConsumers);
    storage.dq_pipeline.init(threadIdx.x, kBackwardConsumers, 1);
  }
  __syncthreads();

  const int warp = sm90::warp_uniform(threadIdx.x / kWarp);
  if (warp >= kBackwardConsumerWarps) {
    sm90::warpgroup_reg_realloc<kLaunchRegisters, kProducerRegisters>();
    const int role = warp - kBackwardConsumerWarps;
    if (role == kBackwardStages) {
      backward_producer(storage, call, descriptors);
    } else if (role < kBackwardStages && sm90::elect_one()) {
      dq_writer(storage, role);
    }
  } else {
    sm90::warpgroup_reg_realloc<kLaunchRegisters, kConsumerRegisters>();
    BackwardConsumer<T, kHeadSize, kCapped>{storage, call, scales, {warp / sm90::kWarpgroupWarps}}
        .run();
  }
}

template <int kHeadSize>
void launch_backward(const Backward& call, Stream stream) {
  using Storage = BackwardStorage<kHeadSize>;
  const Problem& problem = call.problem;
  const int64_t query_rows = int64_t{call.batches} * problem.sequences.query_rows;
  const int64_t key_rows = int64_t{call.batches} * problem.sequences.key_rows;
  launch(backward_prepare_kernel<kHeadSize>, {1 + query_rows, kRowThreads}, stream, call);
  if (call.grad_sinks) launch(sinks_gradient_kernel, {problem.heads, kSinkThreads}, stream, call);
  if (query_rows > 0 && key_rows > 0) {
    const auto describe = [](const Heads& x, int box_rows) {
      return sm90::make_floating_tma_descriptor(x.data, kHeadSize, x.row_stride, box_rows);
    };
    const BackwardDescriptors descriptors{
        describe(problem.q, Storage::kM), describe(problem.k, Storage::kN),
        describe(problem.v, Storage::kN), describe(call.upstream, Storage::kM)};
    with_flag(problem.softcap != 0, [&](auto capped) {
      constexpr bool kCapped = decltype(capped)::value;
      launch(problem.dtype == Dtype::kFloat16
                 ? ordered_backward_kernel<__half, kHeadSize, kCapped>
                 : ordered_backward_kernel<__nv_bfloat16, kHeadSize, kCapped>,
             {call.multiprocessors, kThreads, sizeof(Storage)}, stream, call, descriptors,
             scales_of(problem));
    });
  }
  const int64_t blocks = std::max<int64_t>(ceil_div(query_rows + key_rows, kRowThreads / kWarp), 1);
  launch(backward_finish_kernel<kHeadSize>, {blocks, kRowThreads}, stream, call);
}

}  // namespace

void backward(const Backward& call, Stream stream) {
  switch (call.problem.head_size) {
    case 64:
      return launch_backward<64>(call, stream);
    case 128:
      return launch_backward<128>(call, stream);
    case 256:
      return launch_backward<256>(call, stream);
    default:
      throw std::invalid_argument("samebits: expected a head size of 64, 128 or 256");
  }
}

}  // namespace samebits::attention
