// What the consumers' steps share, forward and backward.
#pragma once

#include "jobs.cuh"
#include "squares.cuh"
#include "state.cuh"

namespace samebits::linattn {

// A Step says whether it goes backward, and whether it reads the state with q.
template <typename Step>
constexpr bool kGivesOutput = Step::kReads && !Step::kBackward;

// What a consumer's step works on. The job stays in shared memory, since registers are all taken.
struct Place {
  const Sizes& sizes;
  const Scan& scan;
  const Job& job;
  int consumer, step;

  __device__ __forceinline__ int top() const { return job.left + consumer * kPanelWidth; }

  // Its rows of this chunk's matrix of V x `width`.
  __device__ __forceinline__ char* saved_matrix(char* saved, int width) const {
    const int64_t number = int64_t{job.first_chunk + step} * sizes.heads + job.head;
    return saved + number * (2 * sizes.value_dim * width);
  }

  __device__ __forceinline__ void save_update(const Operand& update) const {
    save_squares(update, saved_matrix(scan.saved.updates, kChunk), sizes.value_dim, kChunk, top(),
                 0);
  }

  // Through the consumer's panel of values, which it has read by now.
  __device__ __forceinline__ void store_output(const Operand& transposed, Panel& values) const {
    values.store_transposed(transposed);
    sync_warpgroup();
    store_rows(values, scan.output, job.sequence.chunk(step), job.head, top(), sizes.value_dim);
  }

  // For a sequence with nothing to compute.
  template <typename T>
  __device__ __forceinline__ void fill_output() const {
    const Sequence& sequence = job.sequence;
    const uint32_t pair = pack<T>(sequence.filler(), sequence.filler());
    const int column = top() + own_column();
    if (!scan.output.data || column >= sizes.value_dim) return;
#pragma unroll 1
    for (int row = own_row(0); row < sequence.length; row += 16) {
      char* start = address(scan.output, sequence.batch, sequence.start + row, job.head);
      *reinterpret_cast<uint4*>(start + 2 * column) = {pair, pair, pair, pair};
    }
  }

  // Before this step of a forward scan, the state may be wanted as a checkpoint or by the cache.
  __device__ __forceinline__ float* keeper_of_state(const Cache& cache) const {
    const Checkpoints& checkpoints = scan.checkpoints;
    if (checkpoints.states && step < job.chunks && step % checkpoints.every == 0) {
      const int64_t row = checkpoints.offsets[job.number] + step / checkpoints.every;
      return state_at(checkpoints.states, sizes, row, job.head);
    }
    const bool commits = cache.lengths && step > 0 && step == job.sequence.whole_chunks();
    return commits ? job.first : nullptr;
  }
};

// Starts `operands panels^T`, as a group of its own.
template <typename T>
__device__ __forceinline__ void start_read(Matrix& product, const Operand (&operands)[kPanels],
                                           const Panel* panels) {
#pragma unroll
  for (int p = 0; p < kPanels; ++p) start_product<T, kAsIs>(product, operands[p], panels[p], p > 0);
  commit_products();
}

// Rounds the state into `operands`, decays it, and returns `operands panels^T`.
template <typename T, Rule kRule>
__device__ __forceinline__ Matrix read_state(State& state, Operand (&operands)[kPanels],
                                             const Panel* panels, const Stage<kRule>& stage,
                                             const Place& place) {
  const Sizes& sizes = place.sizes;
  operands[0] = rounded<T>(state.panels[0]), operands[1] = rounded<T>(state.panels[1]);
  Matrix product;
  begin_products(operands[0], operands[1]);
  start_read<T>(product, operands, panels);
  if (place.scan.saved.states) {
    char* matrix = place.saved_matrix(place.scan.saved.states, sizes.key_dim);
    const int top = place.top();
    save_squares(operands[0], matrix, sizes.value_dim, sizes.key_dim, top, 0);
    save_squares(operands[1], matrix, sizes.value_dim, sizes.key_dim, top, kPanelWidth);
  }
  state.decay(stage);
  wait_for_products(product, state.panels[0], state.panels[1]);
  return product;
}

}  // namespace samebits::linattn
