// The launchers and their arguments. Absent tensors are null pointers, and outputs are contiguous.
#pragma once

#include "samebits/types.h"

namespace samebits::conv {

// `[batch, length, channels]`, with a last stride of 1.
struct Tokens {
  const void* data;
  int64_t batch_stride, token_stride;
};

// A vector of int32 or int64.
struct Integers {
  const int* data;
  int64_t stride;
  bool is_int64;
};

// What both directions take. The bias has the weight's dtype, which is x's or float32.
struct Problem {
  Tokens x;
  Dtype dtype;
  int64_t batch;
  int length, channels;
  const void *weight, *bias;
  bool float32_weight;
  int64_t weight_stride, tap_stride, bias_stride;
  int width;
  bool silu;
  Integers cu_seqlens;
  int64_t sequences;
};

// `[count, channels, columns]`: each slot's last inputs, oldest first.
struct State {
  void* data;
  int64_t count, slot_stride, channel_stride, column_stride;
  int columns;
  Integers slots;
  const bool* has_initial_state;
  int64_t has_initial_state_stride;
};

struct Grads {
  void *x, *weight, *bias;
  float* partial_sums;  // [tiles, kMostTaps + 1, channels]: by lag, then the bias
};

// As in samebits/linattn/conv/contract.py.
constexpr int kMostTaps = 4, kGradientTile = 128, kFoldLanes = 16;

void convolve(const Problem& problem, const State& state, void* output, Stream stream);

void convolve_backward(const Problem& problem, const Tokens& upstream, const Grads& grads,
                       Stream stream);

}  // namespace samebits::conv
