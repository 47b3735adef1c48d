// The launcher and its arguments.
#pragma once

#include "samebits/types.h"

namespace samebits::logprob::sampling {

// An option has one value a row, or is `number` for all rows if `values` is null.
struct IntegerOption {
  const void* values;
  bool is_int64;
  int64_t number;
};

struct FloatOption {
  const float* values;
  float number;
};

struct Options {
  IntegerOption seed, position, top_k;
  FloatOption temperature, top_p, min_p;
};

// What is kept of 32 logits.
struct alignas(8) Group {
  float max_logit;  // +inf after a NaN
  int sum;          // in fixed point, relative to the exponent that `max_logit` gives
};

// Each has one entry for each group of each row. `ids` is null if no filter was given.
struct Workspace {
  Group* groups;
  int* ids;
};

struct Drawn {
  int64_t* tokens;
  float *logprob, *filtered_logprob, *cutoff;
};

void draw(const Rows& logits, const Options& options, const Workspace& workspace, const Drawn& out,
          Stream stream);

}  // namespace samebits::logprob::sampling
