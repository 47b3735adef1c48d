// The launchers and their arguments. Optional tensors have null pointers.
#pragma once

#include "samebits/types.h"

namespace samebits::linattn {

constexpr int kChunk = 64;
constexpr int kWidest = 128;  // narrower heads are padded with zeros

enum class Rule : int { kGdn, kKda, kGdn2 };
enum class GateKind : int { kLog, kSoftplus, kSigmoid };

// A contiguous tensor.
struct Array {
  void* data;
  Dtype dtype;
};

// `[B, T, heads]`, or `[B, T, heads, width]` with rows that are aligned to 16 bytes.
struct Tokens {
  Tokens() = default;
  Tokens(char* data, Dtype dtype, int64_t batch, int64_t token, int64_t head)
      : data(data),
        dtype(dtype),
        item_bytes(dtype == Dtype::kFloat32 ? 4 : 2),
        batch_bytes(batch * item_bytes),
        token_bytes(token * item_bytes),
        head_bytes(head * item_bytes) {}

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
  Tokens q, k, v, g, b, w;
  Array offsets;
  int* malformed;  // with offsets: `plan` writes whether they are, and the other kernels read it
  Gate gate;
  float scale;
  bool normalize;
  float beta_range;
};

// Held rows have the fused options applied, and v is already multiplied by w.
struct Cache {
  int64_t* lengths;  // null without a cache
  int64_t length_stride;
  Array slots;
  int slot_count;
  Tokens k, v, g, b;
};

struct Checkpoints {
  float* states;
  int64_t* offsets;
  int every;  // in chunks
};

// What a scan keeps of each chunk and head for `key_gradients`, in the inputs' type.
struct Saved {
  char* states;   // [V, K]
  char* updates;  // [V, kChunk]
};

// A pass over each sequence's chunks. Backward, each of these is a gradient.
struct Scan {
  float* first;          // with a cache, its pool of states
  int64_t first_stride;  // in floats, from one sequence or slot to the next
  float* last;
  Tokens input, output;
  Saved saved;
  Checkpoints checkpoints;
};

struct KeyGradients {
  Saved saved;
  char* of_states;  // of the state after each chunk
  Tokens of_output, of_residual;
  Tokens q, k, g, b;  // results; g's is that of the fused gate's value
  int blocks;         // the most to launch
  float* group_sums;  // scratch for grouped heads: [blocks, kGroupSums]
};

constexpr int kGroupSums = 2 * kChunk * kWidest;

struct GateGradients {
  const float* of_gate;
  float* sums;  // scratch: [tiles of kGateTile tokens, gates a token, 2]
  Array g, log_rate, bias;
};

constexpr int kGateTile = 32;

// A single token replaces no held row, so extra blocks of the scan can hold it. That saves a
// launch.
inline bool scan_holds(const Call& call, const Cache& cache) {
  constexpr int kMost = 128;  // sequences; each takes a whole multiprocessor
  const Sizes& sizes = call.sizes;
  return cache.lengths && !call.offsets.data && sizes.tokens == 1 && sizes.sequences <= kMost;
}

void plan(const Call& call, const Checkpoints& checkpoints, Stream stream);
void scan_forward(const Call& call, const Cache& cache, const Scan& scan, Stream stream);
void hold_open_chunks(const Call& call, const Cache& cache, Stream stream);

void scan_backward(const Call& call, const Scan& scan, Stream stream);
void key_gradients(const Call& call, const KeyGradients& grads, Stream stream);
void finish_gates(const Call& call, const GateGradients& grads, Stream stream);
// `of_v` comes holding the gradient of w v.
void finish_values(const Call& call, const Tokens& of_v, const Tokens& of_w, Stream stream);
// Writes the tokens past the last offset, in a contiguous tensor of `width` values a token.
void fill_tail(const Call& call, const Array& out, int64_t width, Stream stream);

}  // namespace samebits::linattn
