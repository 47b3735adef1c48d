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

constexpr int kMaxPreparedSequences = 32;  // one for each lane of a warp

// Scratch for a call with few heads, whose chunks are prepared on other SMs than those that scan.
struct Prepared {
  char* chunks;  // [count, heads, prepared_bytes]
  int* ready;    // [count, heads]
  int count;     // a bound on the call's chunks, and one more for each sequence
};

// A scan over each sequence's chunks. In the backward scan, each tensor is a gradient.
struct ScanParams {
  float* state_in;          // with a cache, its pool of states
  int64_t state_in_stride;  // in floats, from one sequence or slot to the next
  float* state_out;
  TokenTensor input, output;
  Saved saved;
  Checkpoints checkpoints;
  Prepared prepared;
};

struct Cache;

void plan(const Call& call, const Checkpoints& checkpoints, Stream stream);
void scan_forward(const Call& call, const Cache& cache, const ScanParams& scan, Stream stream);
void scan_backward(const Call& call, const ScanParams& scan, Stream stream);

// Those two call these if they are given `scan.prepared`.
void prepared_scan_forward(const Call& call, const Cache& cache, const ScanParams& scan,
                           Stream stream);
void prepared_scan_backward(const Call& call, const ScanParams& scan, Stream stream);
int prepared_bytes(Rule rule, bool normalize);

}  // namespace samebits::linattn
