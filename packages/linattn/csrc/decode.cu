// One new token for each sequence of a cache. It recomputes the open chunk with the scan's
// arithmetic, and so has its bits, but leaves out what only other rows' outputs need.
//
// Grid: two persistent CTAs on each SM, so that one loads while the other computes. Each takes one
// head of one sequence at a time.
//
// Warpgroup 0, the producer: loads the open chunk, appends the token, and computes the inverse.
//
// Warpgroup 1, the consumer: meanwhile loads the state into registers and computes the residuals.
// With the inverse, it then computes v_new and the output.
#include <algorithm>
#include <cstdlib>

#if defined(LOADCS)
#define LOAD __ldcs
#elif defined(LOADCG)
#define LOAD __ldcg
#elif defined(LOAD256)
__device__ __forceinline__ float4 load256(const float4* p) {
  float4 v;
  asm volatile("ld.global.L2::256B.v4.f32 {%0,%1,%2,%3}, [%4];" : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "l"(p));
  return v;
}
#define LOAD load256
#else
#define LOAD *
#endif
#include "decode.h"
#include "decode_consumer.cuh"
#include "decode_producer.cuh"
#include "dispatch.cuh"
#include "samebits/sm90/grid_dependency.cuh"

namespace samebits::linattn {
namespace {

constexpr int kCtasPerSm = 2;

__device__ __forceinline__ void prefetch_bulk(const void* source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

// Returns a slot's length, and adds the token to it once each of its heads has called this. They
// count themselves in the length's high bits.
__device__ __forceinline__ uint64_t read_and_increment(int64_t* length, uint32_t heads) {
  constexpr int kShift = 40;
  auto* counter = reinterpret_cast<unsigned long long*>(length);
  const uint64_t before = atomicAdd(counter, 1ull << kShift);
  if ((uint32_t(before >> kShift) + 1) % heads == 0)
    atomicAdd(counter, 1 - (uint64_t{heads} << kShift));
  return before % (1ull << kShift);
}

__device__ __forceinline__ DecodeHead look_up(const Sizes& sizes, const Cache& cache,
                                              uint32_t index) {
  const uint32_t heads = sizes.heads, scaled = index % heads * sizes.key_heads;
  const int sequence = index / heads;
  const int64_t given = cache.slots.data ? index_at(cache.slots, sequence) : sequence;
  const int slot = given < kPadding || given >= cache.slot_count ? kMalformed : given;
  const int row = slot < 0 ? 0 : read_and_increment(length_of(cache, slot), heads) % kChunk;
  return {sequence, slot, int(index % heads), int(scaled / heads), row, scaled % heads == 0};
}

template <typename T, Rule kRule>
__global__ void __launch_bounds__(kDecodeThreads, kCtasPerSm)
    decode_kernel(const __grid_constant__ Call call, const __grid_constant__ Cache cache,
                  const __grid_constant__ ScanParams scan, uint32_t heads, const __grid_constant__ Dev dev) {
  const Sizes& sizes = call.sizes;
  DecodeStorage<kRule>& smem = shared_storage<DecodeStorage<kRule>>();
  const auto index_of = [&](uint32_t at) { return blockIdx.x + at * gridDim.x; };
  if (threadIdx.x == 0) dev.mark(0, 13);
  grid_dependency_wait();
  if (thread_index() < kMaxDecodeHeads && index_of(thread_index()) < heads)
    smem.heads[thread_index()] = look_up(sizes, cache, index_of(thread_index()));
  if (thread_index() >= kWarpgroupThreads) {  // the producer writes only the lower blocks
    unrolled<4>([&](int i) { thread_vector(smem.inverse, i) = {}; });
  }
  __syncthreads();

  const auto prefetch = [&](int at, int point) {  // DEV
#ifdef NOPREFETCH
    return;
#endif
    const int ahead = point != 3, rows_at = dev.mode % 10 - 1, state_at = dev.mode / 10 % 10 - 1, kind = dev.mode / 100 % 10;
    if ((rows_at != point && state_at != point) || index_of(at + ahead) >= heads) return;
    const DecodeHead& next = smem.heads[at + ahead];
    if (next.slot < 0) return;
    if (rows_at == point) prefetch_cached_rows<kRule>(sizes, cache, next, kind & 4);
    if (state_at != point) return;
    const char* matrix = (const char*)next.state(sizes, scan);
    const int bytes = 4 * sizes.key_dim * sizes.value_dim >> (kind & 2 ? 1 : 0);
    if (kind & 1) {
#pragma unroll 1
      for (int i = thread_index() % 128 * 128; i < bytes; i += 128 * 128) prefetch_to_l2(matrix + i);
    } else if (thread_index() % 128 == 96) {
      prefetch_bulk(matrix, bytes);
    }
  };
  if (warpgroup_index() == 0) {
    for (int at = 0; index_of(at) < heads; ++at) {
      const DecodeHead& work = smem.heads[at];
      if (warp_uniform(work.slot) >= 0) produce_head<T>(smem, call, cache, work, dev, at, [&](int point) { prefetch(at, point); });
    }
    return;
  }
  for (int at = 0; index_of(at) < heads; ++at) {
    const DecodeHead& work = smem.heads[at];
    if (warp_uniform(work.slot) >= 0) {
      consume_head<T>(smem, call, scan, work, dev, at, [&](int point) { prefetch(at, point); });
    } else if (const int channel = thread_index() - kWarpgroupThreads; channel < sizes.value_dim) {
      const float fill = Sequence{0, 0, 0, 0, work.slot}.fill_value();
      reinterpret_cast<uint16_t*>(work.token(scan.output, work.head))[channel] =
          pack_pair<T>(fill, 0);
    }
  }
}

}  // namespace

void decode(const Call& call, const Cache& cache, const ScanParams& scan, Stream stream) {
  const int64_t heads = int64_t{call.sizes.sequences} * call.sizes.heads;
  if (heads == 0) return;
  if (heads > INT_MAX / 2) throw std::length_error("samebits: more than 2^30 heads in a call");
  const int64_t resident = kCtasPerSm * multiprocessors(stream);
  int64_t ctas = std::min(heads, resident * ceil_div(heads, resident * kMaxDecodeHeads));
  const int mode = getenv("DECODE_MODE") ? atoi(getenv("DECODE_MODE")) : 0;  // DEV
  auto* marks = (unsigned long long*)(getenv("DECODE_MARKS") ? atoll(getenv("DECODE_MARKS")) : 0);
  if (mode / 10000 == 1) ctas = ceil_div(heads, ceil_div(heads, ctas));
  if (mode / 10000 == 2) ctas = heads;
  with_type_and_rule(call, [&](auto given, auto rule) {
#ifdef BF16_ONLY
    __nv_bfloat16 type;
#else
    auto type = given;
#endif
    constexpr Rule kRule = decltype(rule)::value;
    // The driver reserves 1 KiB for each CTA.
    static_assert(kCtasPerSm * (sizeof(DecodeStorage<kRule>) + 1024) <= kMaxSmemBytes + 1024);
    Grid grid{ctas, kDecodeThreads, sizeof(DecodeStorage<kRule>)};
    grid.starts_early = mode / 1000 % 10;
    launch(decode_kernel<decltype(type), kRule>, grid, stream, call, cache, scan, uint32_t(heads), Dev{mode, marks});
  });
}

}  // namespace samebits::linattn
