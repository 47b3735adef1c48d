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

#include "decode.h"
#include "decode_consumer.cuh"
#include "decode_producer.cuh"
#include "dispatch.cuh"

namespace samebits::linattn {
namespace {

constexpr int kCtasPerSm = 2;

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

__device__ __forceinline__ DecodeHead look_up(const Call& call, const Cache& cache,
                                              uint32_t index) {
  const uint32_t heads = call.sizes.heads, scaled = index % heads * call.sizes.key_heads;
  const int sequence = index / heads;
  Cache without_lengths = cache;
  without_lengths.lengths = nullptr;
  const int slot = get_sequence(call, without_lengths, sequence).slot;
  const int row = slot < 0 ? 0 : read_and_increment(length_of(cache, slot), heads) % kChunk;
  return {sequence, slot, int(index % heads), int(scaled / heads), row, scaled % heads == 0};
}

// For the consumer, where the slot is padding or out of range.
template <typename T>
__device__ __forceinline__ void fill_output(const Sizes& sizes, const TokenTensor& output,
                                            const DecodeHead& work) {
  const uint32_t channel = thread_index() % kWarpgroupThreads;
  const uint16_t bits = pack_pair<T>(Sequence{0, 0, 0, 0, work.slot}.fill_value(), 0);
  if (channel < sizes.value_dim)
    reinterpret_cast<uint16_t*>(work.token(output, work.head))[channel] = bits;
}

// `heads` counts those of all sequences.
template <typename T, Rule kRule>
__global__ void __launch_bounds__(kDecodeThreads, kCtasPerSm)
    decode_kernel(const __grid_constant__ Call call, const __grid_constant__ Cache cache,
                  const __grid_constant__ ScanParams scan, uint32_t heads) {
  DecodeStorage<kRule>& smem = shared_storage<DecodeStorage<kRule>>();
  const auto index_of = [&](uint32_t at) { return blockIdx.x + at * gridDim.x; };
  if (const uint32_t at = thread_index(); at < kMaxDecodeHeads && index_of(at) < heads)
    smem.heads[at] = look_up(call, cache, index_of(at));
  if (thread_index() >= kWarpgroupThreads) {  // the producer writes only the lower blocks
    unrolled<kRowsPerThread>([&](int i) { thread_vector(smem.inverse, i) = {}; });
  }
  if (thread_index() == kWarpgroupThreads) {
    for (Mbarrier* barrier : {&smem.keys_loaded, &smem.keys_ready, &smem.inverse_ready,
                              &smem.keys_released, &smem.released})
      barrier->init(kWarpgroupThreads);
  }
  __syncthreads();

  int parity = 0;
  if (warpgroup_index() == 0) {
    for (int at = 0; index_of(at) < heads; ++at) {
      if (warp_uniform(smem.heads[at].slot) < 0) continue;
      produce_head<T>(smem, call, cache, smem.heads[at], parity);
      parity ^= 1;
    }
    return;
  }
  for (int at = 0; index_of(at) < heads; ++at) {
    if (warp_uniform(smem.heads[at].slot) < 0) {
      fill_output<T>(call.sizes, scan.output, smem.heads[at]);
    } else {
      consume_head<T>(smem, call, scan, smem.heads[at], parity);
      parity ^= 1;
    }
  }
}

}  // namespace

void decode(const Call& call, const Cache& cache, const ScanParams& scan, Stream stream) {
  const int64_t heads = int64_t{call.sizes.sequences} * call.sizes.heads;
  if (heads == 0) return;
  if (heads > INT_MAX / 2) throw std::length_error("samebits: more than 2^30 heads in a call");
  const int64_t resident = kCtasPerSm * multiprocessors(stream);
  const int64_t ctas = std::min(heads, resident * ceil_div(heads, resident * kMaxDecodeHeads));
  with_type_and_rule(call, [&](auto type, auto rule) {
    constexpr Rule kRule = decltype(rule)::value;
    constexpr int kBytes = sizeof(DecodeStorage<kRule>), kReserved = 1024;  // by the driver
    static_assert(kCtasPerSm * (kBytes + kReserved) <= kMaxSmemBytes + kReserved);
    launch(decode_kernel<decltype(type), kRule>, {ctas, kDecodeThreads, kBytes}, stream, call,
           cache, scan, static_cast<uint32_t>(heads));
  });
}

}  // namespace samebits::linattn
