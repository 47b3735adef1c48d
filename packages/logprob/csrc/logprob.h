// The launchers and their arguments. Optional tensors are null pointers.
#pragma once

#include "samebits/types.h"

namespace samebits::logprob {

struct Logits {
  Rows rows;
  int vocab_size;
  float cap;  // 0 for none
};

struct Targets {
  const void* ids;
  bool is_int64;
  int64_t per_row;
  int64_t ignore_index;
};

struct RowOptions {
  const bool* mask;
  const float* temperatures;
  float temperature;
};

// All that backward needs of a row. A skipped row is all 0, and an invalid one all NaN.
struct RowState {
  float max_logit, log_sum, inverse_temperature, entropy, sum_p_squared;
};

// `logsumexp` and `sum_p_squared` come together, and only with `entropy`.
struct Scores {
  float *logprob, *entropy, *logsumexp, *sum_p_squared;
  RowState* state;
};

struct LaunchShape {
  int threads, blocks_per_row;
};

// The outputs' gradients.
struct Upstream {
  const float *logprob, *entropy, *logsumexp, *sum_p_squared;
  Rows dense;         // replaces `logprob` for log_softmax
  float* dense_sums;  // scratch, one a row
};

// Blocks of a row merge through a cluster, which needs code compiled for sm_90 or later.
int max_blocks_per_row(int device);

// With `log_softmax`, `out.logprob` gets every column's log-prob in place of the targets'.
void score(const Logits& logits, const Targets& targets, const RowOptions& options,
           const Scores& out, bool log_softmax, const LaunchShape& shape, Stream stream);

void score_backward(const Logits& logits, const Targets& targets, const RowState* state,
                    const Upstream& upstream, const Rows& grad, Stream stream);

}  // namespace samebits::logprob
