// Appends the new rows to the cache. It runs after the scan, which may read the rows that they
// replace.
#include <algorithm>

#include "cache_append.cuh"
#include "dispatch.cuh"

namespace samebits::linattn {
namespace {

constexpr int kThreads = 256;

// Grid: sequences x parts. Eight lanes take one row of one head.
//
// All parts need the slot's old length. So a single part advances it itself, and several leave that
// to another launch, with `parts` of 0.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    append_kernel(const __grid_constant__ Call call, const __grid_constant__ Cache cache,
                  int parts) {
  const int sequences = call.sizes.sequences;
  const Sequence sequence = get_sequence(call, cache, blockIdx.x % sequences);
  if (sequence.slot < 0) return;
  if (parts) append_rows<T>(call, cache, sequence, blockIdx.x / sequences, parts);
  __syncthreads();
  if (parts <= 1 && thread_index() == 0) *length_of(cache, sequence.slot) += sequence.length;
}

}  // namespace

void append_to_cache(const Call& call, const Cache& cache, Stream stream) {
  const Sizes& sizes = call.sizes;
  if (sizes.sequences == 0 || sizes.tokens == 0) return;
  const int64_t tokens = ceil_div(int64_t{sizes.batch} * sizes.tokens, sizes.sequences);
  const int parts = std::min<int64_t>(ceil_div(tokens, 2), kChunk / 2);
  with_type(call, [&](auto type) {
    const auto kernel = append_kernel<decltype(type)>;
    launch(kernel, {int64_t{sizes.sequences} * parts, kThreads}, stream, call, cache, parts);
    if (parts > 1) launch(kernel, {sizes.sequences, 32}, stream, call, cache, 0);
  });
}

}  // namespace samebits::linattn
