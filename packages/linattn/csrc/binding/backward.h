#pragma once

#include "../backward.h"
#include "scans.h"

SAMEBITS_FIELDS(DqkgParams, saved, grad_states, grad_output, grad_residual, q, k, g, b, max_ctas,
                group_sums);
SAMEBITS_FIELDS(FusedBackwardParams, states, grad_output, grad_final_state, grad_final_stride, q, k,
                v, g, b, initial_state);
SAMEBITS_FIELDS(GateGradParams, grad_gate, sums, g, log_rate, bias);

inline void bind_backward(pybind11::module_& module) {
  module.attr("GATE_TILE") = kGateTile;
  module.attr("GROUP_SUMS") = kGroupSums;
  module.attr("MAX_FUSED_GROUP") = kMaxFusedGroup;
  module.def("resident_fused_ctas", &resident_fused_ctas);
  def_launcher(module, "fused_backward", &fused_backward, "call, grads");
  def_launcher(module, "backward_dqkg", &backward_dqkg, "call, grads");
  def_launcher(module, "gate_backward", &gate_backward, "call, grads");
  def_launcher(module, "write_gate_backward", &write_gate_backward, "call, grad_v, grad_w");
  def_launcher(module, "fill_tail", &fill_tail, "call, out, width");
}
