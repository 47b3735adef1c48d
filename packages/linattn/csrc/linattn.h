// The launchers and their arguments. Optional tensors have null pointers.
#pragma once

#include "samebits/types.h"

namespace samebits::linattn {

constexpr int kChunk = 64;
constexpr int kMaxHeadDim = 128;  // narrower heads are padded with zeros

enum class Rule : int { kGdn, kKda, kGdn2 };
enum class GateKind : int { kLog, kSoftplus, kSigmoid };

// A contiguous tensor.
struct Array {
  void* data;
  Dtype dtype;
};

// `[B, T, heads]`, or `[B, T, heads, width]` with rows that start on 16 bytes. A cache's rows are
// `[slots, kChunk, heads, ...]`.
struct TokenTensor {
  char* data;
  Dtype dtype;
  int item_bytes;
  int64_t batch_bytes, token_bytes, head_bytes;
};

struct Sizes {
  int batch, tokens, sequences, key_heads, heads, key_dim, value_dim;
};

struct Gate {
  GateKind kind;
  float lower_bound;
  Array log_rate, bias;
};

struct Call {
  Rule rule;
  Sizes sizes;
  TokenTensor q, k, v, g, b, w;
  Array offsets;
  int* malformed;  // with offsets: a flag that `plan` sets if they are invalid
  Gate gate;
  float scale;
  bool normalize;
  float beta_range;
};

// The cache stores the open chunk's rows after the fused norm and gates, and v times w.
struct Cache {
  int64_t* lengths;  // null without a cache
  int64_t length_stride;
  Array slots;
  int slot_count;
  TokenTensor k, v, g, b;
};

struct Checkpoints {
  float* states;
  int64_t* offsets;
  int every;  // in chunks
};

// What a scan saves of each chunk and head for `backward_dqkg`, in the inputs' type.
struct Saved {
  char* states;  // [V, K]
  char* v_new;   // [V, kChunk]
};

// A scan over each sequence's chunks. In the backward scan, each tensor is a gradient.
struct ScanParams {
  float* state_in;          // with a cache, its pool of states
  int64_t state_in_stride;  // in floats, from one sequence or slot to the next
  float* state_out;
  TokenTensor input, output;
  Saved saved;
  Checkpoints checkpoints;
};

struct DqkgParams {
  Saved saved;
  char* grad_states;  // of the state after each chunk
  TokenTensor grad_output, grad_residual;
  TokenTensor q, k, g, b;  // results; g's is taken after the fused gate
  int max_ctas;            // the grid's limit
  float* group_sums;       // scratch for grouped heads: [blocks, kGroupSums]
};

constexpr int kGroupSums = 2 * kChunk * kMaxHeadDim;

struct GateGradParams {
  const float* grad_gate;
  float* sums;  // scratch: [tiles of kGateTile tokens, gates a token, 2]
  Array g, log_rate, bias;
};

constexpr int kGateTile = 32;

// Whether extra CTAs of the scan append the new rows to the cache, which saves a launch. That is
// safe for one token, since it overwrites no row that the scan reads.
inline bool scan_appends(const Call& call, const Cache& cache) {
  constexpr int kMaxSequences = 128;  // each takes a whole SM
  const Sizes& sizes = call.sizes;
  return cache.lengths && !call.offsets.data && sizes.tokens == 1 &&
         sizes.sequences <= kMaxSequences;
}

void plan(const Call& call, const Checkpoints& checkpoints, Stream stream);
void scan_forward(const Call& call, const Cache& cache, const ScanParams& scan, Stream stream);
void append_to_cache(const Call& call, const Cache& cache, Stream stream);

void scan_backward(const Call& call, const ScanParams& scan, Stream stream);
void backward_dqkg(const Call& call, const DqkgParams& grads, Stream stream);
void gate_backward(const Call& call, const GateGradParams& grads, Stream stream);
// On entry, `grad_v` holds the gradient of w v.
void write_gate_backward(const Call& call, const TokenTensor& grad_v, const TokenTensor& grad_w,
                         Stream stream);
// Writes the tokens past the last offset, in a contiguous tensor of `width` values a token.
void fill_tail(const Call& call, const Array& out, int64_t width, Stream stream);

}  // namespace samebits::linattn
