// What the scan's consumers share, forward and backward.
#pragma once

#include "core_matrices.cuh"
#include "samebits/sm90/pipeline.cuh"
#include "scheduler.cuh"
#include "state.cuh"

namespace samebits::linattn {

// A Step says whether it goes backward (kBackward), and whether it needs q (kUsesQ).
template <typename Step>
constexpr bool kWritesOutput = Step::kUsesQ && !Step::kBackward;

// The chunk that a scan reaches after `done` others.
template <typename Step>
__device__ __forceinline__ int step_after(const WorkTile& work, int done) {
  return Step::kBackward ? work.chunks - 1 - done : done;
}

// The chunk that a consumer is working on. The work tile stays in shared memory to save registers.
struct ChunkContext {
  const Sizes& sizes;
  const ScanParams& scan;
  const WorkTile& work;
  int consumer, step;

  __device__ __forceinline__ int value_start() const {
    return work.value_start + consumer * kTileWidth;
  }

  // This chunk's matrix of V x `width`, among those that the scan saves.
  __device__ __forceinline__ char* saved_matrix(char* saved, int width) const {
    const int64_t number = int64_t{work.first_chunk + step} * sizes.heads + work.head;
    return saved + number * (2 * sizes.value_dim * width);
  }

  __device__ __forceinline__ void save_state(const OperandTile (&state)[kHeadTiles]) const {
    char* matrix = saved_matrix(scan.saved.states, sizes.key_dim);
    const int first_row = value_start();
    store_core_matrices(state[0], matrix, sizes.value_dim, sizes.key_dim, first_row, 0);
    store_core_matrices(state[1], matrix, sizes.value_dim, sizes.key_dim, first_row, kTileWidth);
  }

  __device__ __forceinline__ void save_v_new(const OperandTile& v_new) const {
    store_core_matrices(v_new, saved_matrix(scan.saved.v_new, kChunk), sizes.value_dim, kChunk,
                        value_start(), 0);
  }

  // The output is transposed through the consumer's tile of v, where each warp has put its part.
  __device__ __forceinline__ void store_output(SmemTile& v_tile) const {
    warpgroup_sync();
    store_rows(v_tile, scan.output, work.sequence.chunk(step), work.head, value_start(),
               sizes.value_dim);
  }

  // For a sequence with nothing to compute.
  template <typename T>
  __device__ __forceinline__ void fill_output() const {
    const Sequence& sequence = work.sequence;
    const uint32_t pair = pack_pair<T>(sequence.fill_value(), sequence.fill_value());
    const int column = value_start() + thread_column();
    if (!scan.output.data || column >= sizes.value_dim) return;
#pragma unroll 1
    for (int row = thread_row(0); row < sequence.length; row += 16) {
      char* start = address(scan.output, sequence.batch, sequence.start + row, work.head);
      *reinterpret_cast<uint4*>(start + 2 * column) = {pair, pair, pair, pair};
    }
  }

  // Where the state before this chunk has to be stored: a checkpoint, the cache, or nowhere.
  __device__ __forceinline__ float* state_destination(const Cache& cache) const {
    const Checkpoints& checkpoints = scan.checkpoints;
    if (checkpoints.states && step < work.chunks && step % checkpoints.every == 0) {
      const int64_t row = checkpoints.offsets[work.number] + step / checkpoints.every;
      return state_at(checkpoints.states, sizes, row, work.head);
    }
    const bool commits = cache.lengths && step > 0 && step == work.sequence.whole_chunks();
    return commits ? work.state_in : nullptr;
  }

  // The next chunk that may have one, or the end.
  __device__ __forceinline__ int next_destination(const Cache& cache) const {
    if (scan.checkpoints.states) return min(step + scan.checkpoints.every, work.chunks);
    const int whole_chunks = work.sequence.whole_chunks();
    return cache.lengths && step < whole_chunks ? whole_chunks : work.chunks;
  }
};

// The consumer of a CTA that has one work tile: takes its state through every stage of `smem`.
template <typename T, typename Step, typename Storage>
__device__ __forceinline__ void scan_work_tile(Storage& smem, ChunkContext context,
                                               const Cache& cache) {
  const Sizes& sizes = context.sizes;
  const ScanParams& scan = context.scan;
  const WorkTile& work = context.work;
  if (work.sequence.slot < 0) context.fill_output<T>();
  State state;
  state.fill(work.sequence.fill_value());
  if (work.state_in) state.load(sizes, work.state_in, context.value_start());
  const int chunks = warp_uniform(work.chunks);
  PipelineState pipe{Storage::kStages};
  for (int done = 0;;) {
    context.step = done;
    float* destination = Step::kBackward ? nullptr : context.state_destination(cache);
    if (destination) state.store(sizes, destination, context.value_start());
    if (done == chunks) break;
    const int stop = Step::kBackward ? chunks : warp_uniform(context.next_destination(cache));
    do {
      context.step = step_after<Step>(work, done);
      smem.pipeline.consumer_wait(pipe);
      Step::template run<T>(state, smem.stages[pipe.index()], context);
      smem.pipeline.consumer_release(pipe);
      pipe.advance();
    } while (++done < stop);
  }
  if (scan.state_out && work.number < sizes.sequences) {
    state.store(sizes, state_at(scan.state_out, sizes, work.number, work.head),
                context.value_start());
  }
}

// Issues `operands tiles^T` as one wgmma batch.
template <typename T>
__device__ __forceinline__ void issue_state_gemm(AccTile& product,
                                                 const OperandTile (&operands)[kHeadTiles],
                                                 const SmemTile* tiles) {
#pragma unroll
  for (int p = 0; p < kHeadTiles; ++p)
    warpgroup_gemm<T, Major::K>(product, operands[p], tiles[p], p > 0);
  warpgroup_commit_batch();
}

// Rounds the state into `operands`, and returns `operands tiles^T`. While that product runs, it
// saves the rounded state if asked to, and decays the float32 one.
template <typename T, Rule kRule>
__device__ __forceinline__ AccTile multiply_and_decay_state(State& state,
                                                            OperandTile (&operands)[kHeadTiles],
                                                            const SmemTile* tiles,
                                                            const KeyStage<kRule>& stage,
                                                            const ChunkContext& context) {
  operands[0] = downcast<T>(state.tiles[0]), operands[1] = downcast<T>(state.tiles[1]);
  AccTile product;
  warpgroup_arrive(operands[0], operands[1]);
  issue_state_gemm<T>(product, operands, tiles);
  if (context.scan.saved.states) context.save_state(operands);
  state.decay(stage);
  warpgroup_wait<0>(product, state.tiles[0], state.tiles[1]);
  return product;
}

// For GDN's backward step: grad_output times q's row factors, as a high and a low part. One
// rounding here would be most of the error in the initial state's gradient.
template <typename T>
__device__ __forceinline__ void scale_grad_output(OperandTile& high, OperandTile& low,
                                                  SmemTile& grad_output,
                                                  const KeyStage<Rule::kGdn>& stage) {
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    const AccFragment exact =
        upcast<T>(grad_output.load_transposed(b, warp())) * broadcast_columns(stage.q_scale, b);
    high.frag[b] = downcast<T>(exact);
    low.frag[b] = downcast<T>(exact + -upcast<T>(high.frag[b]));
  }
}

}  // namespace samebits::linattn
