#include "linattn.h"
#include "samebits/launcher.h"

using samebits::def_launcher;
using samebits::Stream;
using namespace samebits::linattn;

SAMEBITS_FIELDS(Array, data, dtype);
SAMEBITS_FIELDS(TokenTensor, data, dtype, item_bytes, batch_bytes, token_bytes, head_bytes);
SAMEBITS_FIELDS(Sizes, batch, tokens, sequences, key_heads, heads, key_dim, value_dim);
SAMEBITS_FIELDS(Gate, kind, lower_bound, log_rate, bias);
SAMEBITS_FIELDS(Call, rule, sizes, q, k, v, g, b, w, offsets, malformed, gate, scale, normalize,
                beta_range);
SAMEBITS_FIELDS(Cache, lengths, length_stride, slots, slot_count, k, v, g, b);
SAMEBITS_FIELDS(Checkpoints, states, offsets, every);
SAMEBITS_FIELDS(Saved, states, v_new);
SAMEBITS_FIELDS(ScanParams, state_in, state_in_stride, state_out, input, output, saved,
                checkpoints);
SAMEBITS_FIELDS(DqkgParams, saved, grad_states, grad_output, grad_residual, q, k, g, b, max_ctas,
                group_sums);
SAMEBITS_FIELDS(GateGradParams, grad_gate, sums, g, log_rate, bias);

namespace {

void attend(const Call& call, const ScanParams& scan, Stream stream) {
  plan(call, scan.checkpoints, stream);
  scan_forward(call, {}, scan, stream);
}

void append(const Call& call, const Cache& cache, const ScanParams& scan, Stream stream) {
  plan(call, {}, stream);
  scan_forward(call, cache, scan, stream);
  if (!scan_appends(call, cache)) append_to_cache(call, cache, stream);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  module.attr("GATE_TILE") = kGateTile;
  module.attr("GROUP_SUMS") = kGroupSums;
  module.def("probe", &samebits::probe);
  def_launcher(module, "plan", &plan, "call, checkpoints");
  def_launcher(module, "attend", &attend, "call, scan");
  def_launcher(module, "append", &append, "call, cache, scan");
  def_launcher(module, "scan_backward", &scan_backward, "call, scan");
  def_launcher(module, "backward_dqkg", &backward_dqkg, "call, grads");
  def_launcher(module, "gate_backward", &gate_backward, "call, grads");
  def_launcher(module, "write_gate_backward", &write_gate_backward, "call, grad_v, grad_w");
  def_launcher(module, "fill_tail", &fill_tail, "call, out, width");
}
