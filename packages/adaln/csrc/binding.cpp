#include "adaln.h"
#include "samebits/launcher.h"

using samebits::def_launcher;
using namespace samebits::adaln;

SAMEBITS_FIELDS(Shape, tokens, length, width, banks);
SAMEBITS_FIELDS(View, data, dtype, sample_stride, position_stride, bank_stride);
SAMEBITS_FIELDS(Tiling, groups, length, banks, tile, tiles);
SAMEBITS_FIELDS(Index, data, dtype, period);
SAMEBITS_FIELDS(Tables, shift, scale, gate, weight);
SAMEBITS_FIELDS(Output, data, dtype, stride);
SAMEBITS_FIELDS(Forward, shape, x, branch, tables, index, centred, eager, eps, y, updated,
                gate_copy, state);
SAMEBITS_FIELDS(Backward, shape, state, x, branch, tables, centred, inverse_width, grad_y,
                grad_updated, grad_gate_copy, grad_x, grad_branch);
SAMEBITS_FIELDS(TableGrads, of);
SAMEBITS_FIELDS(Partials, of, used);

PYBIND11_MODULE(_C, module) {
  module.def("probe", &samebits::probe);
  def_launcher(module, "forward", &forward, "call, aligned, min_threads");
  def_launcher(module, "tile_gradients", &tile_gradients, "call, tiling, partials, min_threads");
  def_launcher(module, "token_gradients", &token_gradients,
               "call, per_token, aligned, min_threads");
  def_launcher(module, "fold_tokens", &fold_tokens, "call, tiling, partials, aligned");
  def_launcher(module, "fold_tiles", &fold_tiles, "tiling, width, partials, grad_gate, grads");
}
