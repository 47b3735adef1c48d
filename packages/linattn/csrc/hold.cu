// Holds a cached call's rows after its scan, which may have read those that they replace.
#include <algorithm>

#include "dispatch.cuh"
#include "hold.cuh"

namespace samebits::linattn {
namespace {

constexpr int kThreads = 256;

// `parts` blocks share a sequence. All of them need its old length, so a lone block may then count
// its tokens, and several leave that to a launch of no parts.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    hold_kernel(const __grid_constant__ Call call, const __grid_constant__ Cache cache, int parts) {
  const int sequences = call.sizes.sequences;
  const Sequence sequence = sequence_of(call, cache, blockIdx.x % sequences);
  if (sequence.slot < 0) return;
  if (parts) hold_rows<T>(call, cache, sequence, blockIdx.x / sequences, parts);
  __syncthreads();
  if (parts <= 1 && thread() == 0) *length_of(cache, sequence.slot) += sequence.length;
}

}  // namespace

void hold_open_chunks(const Call& call, const Cache& cache, Stream stream) {
  const Sizes& sizes = call.sizes;
  if (sizes.sequences == 0 || sizes.tokens == 0) return;
  const int64_t tokens = ceil_div(int64_t{sizes.batch} * sizes.tokens, sizes.sequences);
  const int parts = std::min<int64_t>(ceil_div(tokens, 2), kChunk / 2);
  with_type(call, [&](auto type) {
    const auto kernel = hold_kernel<decltype(type)>;
    launch(kernel, {int64_t{sizes.sequences} * parts, kThreads}, stream, call, cache, parts);
    if (parts > 1) launch(kernel, {sizes.sequences, 32}, stream, call, cache, 0);
  });
}

}  // namespace samebits::linattn
