// The launchers and their arguments. Optional tensors have null pointers.
#pragma once

#include "samebits/types.h"

namespace samebits::adaln {

struct Shape {
  int tokens, length, width, banks;  // `length` is S
};

// A tensor that we read: rows of unit stride, found by a token's sample, position and bank.
struct View {
  const void* data;
  Dtype dtype;
  int64_t sample_stride, position_stride, bank_stride;  // in bytes
};

// The folds of backward. Fold (g * tiles + t) * banks + r adds the tokens of bank r in tile t of
// group g.
struct Tiling {
  int groups, length, banks, tile, tiles;
};

struct Index {
  const void* data;
  Dtype dtype;
  int period;  // its number of elements
};

struct Tables {
  View shift, scale, gate, weight;
};

// A tensor that we write, by row number.
struct Output {
  void* data;
  Dtype dtype;
  int64_t stride;  // in bytes
};

// All that backward needs of a token. `zero` is +0, or NaN for a bad index, whose bank is 0.
struct alignas(16) TokenState {
  float mean, rstd, bank, zero;
};

struct Forward {
  Shape shape;
  View x, branch;
  Tables tables;
  Index index;
  bool centred, eager;
  float eps;
  Output y, updated, gate_copy;
  TokenState* state;
};

struct Backward {
  Shape shape;
  const TokenState* state;
  View x, branch;  // x is what the norm read
  Tables tables;
  bool centred;
  float inverse_width;
  View grad_y, grad_updated, grad_gate_copy;
  Output grad_x, grad_branch;
};

enum Table { kShift, kScale, kGate, kWeight, kTables };

struct TableGrads {
  Output of[kTables];
};

// Each table's sums, [folds, width]. Where `used` is given, a fold with no token writes only that.
struct Partials {
  float* of[kTables];
  bool* used;
};

// `aligned` says that every row of every tensor is made of whole, aligned vectors of 8 elements.
// A block has the threads that its row needs, and at least `min_threads` (at most 512).
void forward(const Forward& call, bool aligned, int min_threads, Stream stream);

// The inputs' gradients and the partials in one pass, for aligned rows. It needs one dtype for all
// but the tables, a thread for each vector and each position of a tile, and shared memory for two
// tokens. Without those it does nothing, and returns false.
bool tile_gradients(const Backward& call, const Tiling& tiling, const Partials& partials,
                    int min_threads, Stream stream);

// The inputs' gradients of any call, and those of tables with a row for each token.
void token_gradients(const Backward& call, const TableGrads& per_token, bool aligned,
                     int min_threads, Stream stream);

// The partials of any call, once `grad_x` is written.
void fold_tokens(const Backward& call, const Tiling& tiling, const Partials& partials, bool aligned,
                 Stream stream);

// Folds the partials into the tables' gradients. `grad_gate` is the upstream gradient of a gate
// that was copied once for each group.
void fold_tiles(const Tiling& tiling, int width, const Partials& partials, const View& grad_gate,
                const TableGrads& grads, Stream stream);

}  // namespace samebits::adaln
