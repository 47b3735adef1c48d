// The launchers that take the scans' results back to the inputs, and their arguments.
#pragma once

#include "linattn.h"

namespace samebits::linattn {

struct DqkgParams {
  Saved saved;
  char* grad_states;  // of the state after each chunk
  TokenTensor grad_output, grad_residual;
  TokenTensor q, k, g, b;  // results; g's is taken after the fused gate
  int max_ctas;            // the grid's limit
  float* group_sums;       // scratch for grouped heads: [blocks, kGroupSums]
};

constexpr int kGroupSums = 2 * kChunk * kMaxHeadDim;

// For GDN with K = V = kMaxHeadDim, and at most kMaxFusedGroup value heads to a key head.
struct FusedBackwardParams {
  const char* states;  // before each chunk, as `Saved` has them
  TokenTensor grad_output;
  float* grad_final_state;
  int64_t grad_final_stride;  // in floats, from one sequence to the next
  TokenTensor q, k, v, g, b;  // results; g's is taken after the fused gate
  float* initial_state;       // also a result
};

constexpr int kMaxFusedGroup = 8;  // the largest portable cluster

struct GateGradParams {
  const float* grad_gate;
  float* sums;  // scratch: [tiles of kGateTile tokens, gates a token, 2]
  Array g, log_rate, bias;
};

constexpr int kGateTile = 32;

void backward_dqkg(const Call& call, const DqkgParams& grads, Stream stream);
void fused_backward(const Call& call, const FusedBackwardParams& grads, Stream stream);
// How many of its CTAs a device runs at once, with `group` value heads to a key head.
int resident_fused_ctas(int device, int group);
void gate_backward(const Call& call, const GateGradParams& grads, Stream stream);
// On entry, `grad_v` holds the gradient of w v.
void write_gate_backward(const Call& call, const TokenTensor& grad_v, const TokenTensor& grad_w,
                         Stream stream);
// Writes the tokens past the last offset, in a contiguous tensor of `width` values a token.
void fill_tail(const Call& call, const Array& out, int64_t width, Stream stream);

}  // namespace samebits::linattn
