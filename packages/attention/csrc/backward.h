// Backward's launcher. cuda/backward.py allocates what it takes.
#pragma once

#include "attention.h"

namespace samebits::attention {

// Uninitialised memory for one call.
struct BackwardWorkspace {
  float* delta;     // [B, H, T]: each query's upstream . result
  float* dq_sums;   // [B, H, T, D]
  float* dkv_sums;  // [B, L, G, 2, D]. May be null if no sequence can have two chunks
  int* work_ends;   // [S]: the work items of each sequence and those before it
  int* counters;    // the next ticket, then dq's counters, then dk's and dv's
  int64_t dq_counters, dkv_counters;
};

struct Backward {
  Problem problem;
  int batches;
  Heads upstream, result;
  const float* lse;
  void *grad_q, *grad_k, *grad_v;
  float* grad_sinks;  // may be null
  BackwardWorkspace workspace;
  int chunk_steps;  // see backward_schedule.cuh
  int multiprocessors;
};

void backward(const Backward& call, Stream stream);

}  // namespace samebits::attention
