// The head's launchers and their arguments. Optional tensors are null pointers.
#pragma once

#include "../shards.h"

namespace samebits::logprob {

// Row-major. An operand's rows start on 16-byte boundaries.
struct Matrix {
  void* data;
  Dtype dtype;
  int64_t rows, columns, stride;
};

// The launch's shape, which cuda.py chooses for sm90::DenseScheduler. No bit depends on it.
struct Plan {
  int clusters, cluster_size, splits, group_m;
};

// The logits `(hidden weight^T + bias) * scale`.
struct Projection {
  Matrix hidden, weight;
  const float* bias;
  float scale;
};

// The ids that each row allows, and scratch for them as bits.
struct Allowed {
  const int64_t* ids;
  int64_t per_row;
  int64_t first_id;  // of the weight's first row
  uint32_t* bits;    // zeros, `words` a row
  int words;
};

void project(const Projection& projection, const Matrix& logits, const Plan& plan, Stream stream);

// out = a b, or a^T b. With `resume`, the accumulators start from a float32 `out`.
void multiply(const Matrix& a, bool transposed, const Matrix& b, const Matrix& out, bool resume,
              const Plan& plan, Stream stream);

// Writes `plan.splits` partial sums a row. Each row's message gets the logits of its targets, and
// of the groups that cross the shard's edges.
void sum_products(const Projection& projection, const Allowed& allowed, float cap,
                  const Targets& targets, const RowOptions& options, bool with_stats,
                  const Shard& shard, const Plan& plan, Stream stream);

// Writes the logits' gradient. `first_id` is that of the weight's first row among the targets.
void logits_gradient(const Projection& projection, const Allowed& allowed, float cap,
                     const Targets& targets, int first_id, const RowState* states,
                     const Upstream& upstream, const Matrix& grad, const Plan& plan, Stream stream);

}  // namespace samebits::logprob
