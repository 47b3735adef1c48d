#pragma once

#include "../cache.h"
#include "samebits/launcher.h"

using namespace samebits::linattn;
using samebits::def_launcher;
using samebits::Stream;

SAMEBITS_FIELDS(Array, data, dtype);
SAMEBITS_FIELDS(TokenTensor, data, dtype, item_bytes, batch_bytes, token_bytes, head_bytes);
SAMEBITS_FIELDS(Sizes, batch, tokens, sequences, key_heads, heads, key_dim, value_dim);
SAMEBITS_FIELDS(Gate, kind, lower_bound, log_rate, bias);
SAMEBITS_FIELDS(Call, rule, sizes, q, k, v, g, b, w, offsets, malformed, gate, scale, normalize,
                beta_range);
SAMEBITS_FIELDS(Checkpoints, states, offsets, every);
SAMEBITS_FIELDS(Saved, states, v_new);
SAMEBITS_FIELDS(Prepared, chunks, ready, count);
SAMEBITS_FIELDS(ScanParams, state_in, state_in_stride, state_out, input, output, saved, checkpoints,
                prepared);

inline void attend(const Call& call, const ScanParams& scan, Stream stream) {
  plan(call, scan.checkpoints, stream);
  scan_forward(call, {}, scan, stream);
}

inline void bind_scans(pybind11::module_& module) {
  module.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  module.attr("MAX_PREPARED_SEQUENCES") = kMaxPreparedSequences;
  module.def("prepared_bytes",
             [](int rule, bool normalize) { return prepared_bytes(Rule{rule}, normalize); });
  def_launcher(module, "plan", &plan, "call, checkpoints");
  def_launcher(module, "attend", &attend, "call, scan");
  def_launcher(module, "scan_backward", &scan_backward, "call, scan");
}
