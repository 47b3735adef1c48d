// A producer-consumer pipeline over a ring of stages in shared memory. The kernel owns the stages;
// the pipeline has a full and an empty barrier for each.
//
//   producer: producer_acquire, fill the stage, producer_commit, advance
//   consumer: consumer_wait,    read the stage, consumer_release, advance
#pragma once

#include "samebits/sm90/mbarrier.cuh"

namespace samebits::sm90 {

// A thread's position in the ring. The phase flips each time the index wraps.
struct PipelineState {
  int stages;     // in use, which may be fewer than the pipeline has
  int count = 0;  // modulo 2 * stages

  __device__ __forceinline__ int phase() const { return count >= stages; }
  __device__ __forceinline__ int index() const { return count - (phase() ? stages : 0); }
  __device__ __forceinline__ void advance() { count = count + 1 == 2 * stages ? 0 : count + 1; }
};

template <int kStages>
struct Pipeline {
  Mbarrier full[kStages], empty[kStages];

  // One thread calls it for each stage, with the number of commits and releases that a phase
  // takes. A barrier of the CTA, or of the cluster, must follow.
  __device__ __forceinline__ void init(uint32_t stage, int commits, int releases) {
    full[stage].init(commits);
    empty[stage].init(releases);
  }

  // Every stage starts empty, so the first pass doesn't wait.
  __device__ __forceinline__ void producer_acquire(PipelineState state) {
    empty[state.index()].wait(state.phase() ^ 1);
  }

  __device__ __forceinline__ void producer_commit(PipelineState state) {
    full[state.index()].arrive();
  }

  // The commit of a stage that TMA fills. It comes first, and returns the copies' barrier.
  __device__ __forceinline__ Mbarrier& producer_expect(PipelineState state, int bytes) {
    Mbarrier& barrier = full[state.index()];
    barrier.arrive_and_expect_tx(bytes);
    return barrier;
  }

  // Waits for the last releases: a CTA must not exit while others can arrive at its barriers.
  __device__ __forceinline__ void producer_tail(PipelineState state) {
    for (int i = 0; i < state.stages; ++i, state.advance()) producer_acquire(state);
  }

  __device__ __forceinline__ void consumer_wait(PipelineState state) {
    full[state.index()].wait(state.phase());
  }

  __device__ __forceinline__ void consumer_release(PipelineState state) {
    empty[state.index()].arrive();
  }

  // Releases the stage to the producer in CTA `rank` of the cluster, which multicasts into it.
  __device__ __forceinline__ void consumer_release(PipelineState state, int rank) {
    empty[state.index()].arrive_remote(rank);
  }
};

}  // namespace samebits::sm90
