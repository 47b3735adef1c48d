// The launchers' arguments. calls.py describes the same calls.
#pragma once

#include "samebits/types.h"

namespace samebits::norm {

// A contiguous tensor. An absent one has no data.
struct Dense {
  void* data;
  Dtype dtype;
};

struct Options {
  bool centred, sigmoid;
  Dtype before, after;  // what a value is rounded to before the weight, and after it
  Dtype weight_dtype;
  float weight_offset;
};

struct Forward {
  Rows x, residual, gate;
  Dense weight, bias;
  Options options;
  float eps;
  Dense y, total;
  float* stats;
};

struct Backward {
  Rows x, gate, grad_y, grad_total;
  Dense weight;
  Options options;
  const float* stats;
  Dense grad_x, narrow_grad_x, grad_gate, grad_weight, grad_bias;
  int folds;            // in the contract
  int folds_per_block;  // a power of two
  // One row for each block, for each of the two gradients that is wanted.
  float *weight_partials, *bias_partials;
};

// `aligned` says that every tensor is made of whole, aligned vectors of 8 elements.
void normalize(const Forward& call, bool aligned, Stream stream);
void normalize_backward(const Backward& call, bool aligned, Stream stream);

}  // namespace samebits::norm
