// Validates a packed call's offsets, and finds where each sequence's checkpoints start.
//
// Grid: one CTA. All its threads validate, and its first warp then takes the prefix sum.
#include "dispatch.cuh"
#include "sequences.cuh"

namespace samebits::linattn {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    plan_kernel(const __grid_constant__ Call call, Checkpoints checkpoints) {
  const int count = call.sizes.sequences;
  if (call.offsets.data) {
    bool malformed = index_at(call.offsets, 0) != 0;
    for (int at = thread_index(); at <= count; at += kThreads) {
      const int64_t stop = at < count ? index_at(call.offsets, at + 1) : call.sizes.tokens;
      malformed |= index_at(call.offsets, at) > stop;
    }
    malformed = __syncthreads_or(malformed);
    if (thread_index() == 0) *call.malformed = malformed;
    __syncthreads();
  }
  if (!checkpoints.offsets || thread_index() >= 32) return;

  int64_t before = 0;
  for (int first = 0; first <= count; first += 32) {
    const int number = first + lane();
    const int length = number < count ? get_sequence(call, Cache{}, number).length : 0;
    int earlier = 0, span = length ? (length - 1) / kChunk / checkpoints.every + 1 : 0;
    for (int mask = 1; mask < 32; mask *= 2) {
      const int sibling = shfl_xor(span, mask);
      if (lane() & mask) earlier += sibling;
      span += sibling;
    }
    if (number <= count) checkpoints.offsets[number] = before + earlier;
    before += span;
  }
}

}  // namespace

void plan(const Call& call, const Checkpoints& checkpoints, Stream stream) {
  if (call.sizes.tokens > INT_MAX / 2) throw std::length_error("samebits: more than 2^30 tokens");
  if (call.offsets.data || checkpoints.offsets) {
    launch(plan_kernel, {1, kThreads}, stream, call, checkpoints);
  }
}

}  // namespace samebits::linattn
