// Prepares the chunks of a call with few heads, on the SMs that its scan leaves idle.
//
// Grid: persistent. Each warpgroup is a producer of scan.cuh, which takes chunks of any head. It
// stores each one to global memory, and then sets its flag. It never waits for the scan.
#include "prepared.cuh"
#include "scan_producer.cuh"

namespace samebits::linattn {
namespace {

// One kernel serves all passes: an input that a pass doesn't need has a null pointer.
struct AnyStep {
  static constexpr bool kBackward = false, kUsesQ = true;
};

template <Rule kRule>
struct PrepareStorage {
  static constexpr int kProducers = kRule == Rule::kGdn ? 3 : 1;  // as many as fit
  static constexpr int kThreads = kProducers * kWarpgroupThreads;

  std::conditional_t<PreparedLayout<kRule>::kHasV, Stage<kRule>, KeyStage<kRule>>
      stages[kProducers];
  ProducerStorage<kRule> producers[kProducers];
  WorkTile sequences[kMaxPreparedSequences];  // the first head of each
};

struct PrepareItem {
  int number, head, done;  // `done` chunks of its sequence come earlier in the pass
};

// The first chunk of every sequence and head, then the second of those that have one, and so on.
// Each lane gives the number of chunks in its sequence.
__device__ __forceinline__ PrepareItem item_at(int index, int heads, int chunks) {
  const int position = index / heads;
  for (int done = 0;;) {
    const uint32_t longer = __ballot_sync(kAllLanes, chunks > done);
    const int rest = position - __reduce_add_sync(kAllLanes, min(chunks, done));
    if (rest < __popc(longer)) {
      const int rank = __popc(longer << (31 - lane()));
      return {__ffs(__ballot_sync(kAllLanes, rank > rest)) - 1, index % heads, done};
    }
    done += rest / __popc(longer);
  }
}

template <typename T, Rule kRule>
__global__ void __launch_bounds__(PrepareStorage<kRule>::kThreads, 1)
    prepare_kernel(const __grid_constant__ Call call, const __grid_constant__ Cache cache,
                   const __grid_constant__ ScanParams scan, Pass pass) {
  using Storage = PrepareStorage<kRule>;
  using Layout = PreparedLayout<kRule>;
  launch_dependents();
  Storage& smem = shared_storage<Storage>();
  const Sizes& sizes = call.sizes;
  if (thread_index() < sizes.sequences) {
    smem.sequences[thread_index()] =
        get_work_tile(call, cache, scan, thread_index() * sizes.heads, 0);
  }
  for (auto& stage : smem.stages) clear<Storage::kThreads>(stage);
  __syncthreads();

  const int producer = warpgroup_index(), stride = Storage::kProducers * gridDim.x;
  const int chunks = lane() < sizes.sequences ? smem.sequences[lane()].chunks : 0;
  const int items = __reduce_add_sync(kAllLanes, chunks) * sizes.heads;
  const Layout layout(call.normalize);
  auto& stage = smem.stages[producer];
  for (int index = producer * gridDim.x + blockIdx.x; index < items; index += stride) {
    const PrepareItem item = item_at(index, sizes.heads, chunks);
    WorkTile work = smem.sequences[item.number];
    work.head = item.head, work.key_head = item.head / (sizes.heads / sizes.key_heads);
    const int step = pass == Pass::kBackward ? work.chunks - 1 - item.done : item.done;
    produce_stage<T, kRule, AnyStep>(stage, smem.producers[producer], call, cache, call.v, work,
                                     step, kHeadTiles, [] { warpgroup_sync(); });
    warpgroup_sync();
    if (warp_uniform(warp()) == 0 && elect_one()) {
      const int64_t at = prepared_index(sizes, work, step);
      const auto store = [&](int offset, int bytes) {
        tma_store_bulk(layout.address(scan.prepared, at, offset),
                       reinterpret_cast<const char*>(&stage) + offset, bytes);
      };
      layout.for_parts(pass != Pass::kStateOnly, store);
      if (Layout::kHasV && pass != Pass::kBackward) store(Layout::kV, Layout::kHeadBytes);
      tma_store_wait_written();
      fence_proxy_async_global();
      counter_increment(scan.prepared.ready + at);
    }
    __syncwarp();
  }
}

}  // namespace

int prepared_bytes(Rule rule, bool normalize) {
  if (rule == Rule::kGdn) return PreparedLayout<Rule::kGdn>(normalize).bytes();
  if (rule == Rule::kKda) return PreparedLayout<Rule::kKda>(normalize).bytes();
  return PreparedLayout<Rule::kGdn2>(normalize).bytes();
}

void prepare_chunks(const Call& call, const Cache& cache, const ScanParams& scan, Pass pass,
                    int ctas, Stream stream) {
  Call needed = call;
  if (pass == Pass::kStateOnly) needed.q.data = nullptr;
  if (pass == Pass::kBackward) needed.v.data = nullptr;
  check(cudaSetDevice(stream.device));
  check(cudaMemsetAsync(scan.prepared.ready, 0,
                        sizeof(int) * scan.prepared.count * call.sizes.heads,
                        static_cast<cudaStream_t>(stream.handle)));
  with_type_and_rule(call, [&](auto type, auto rule) {
    constexpr Rule kRule = decltype(rule)::value;
    using Storage = PrepareStorage<kRule>;
    launch(prepare_kernel<decltype(type), kRule>, {ctas, Storage::kThreads, sizeof(Storage)},
           stream, needed, cache, scan, pass);
  });
}

}  // namespace samebits::linattn
