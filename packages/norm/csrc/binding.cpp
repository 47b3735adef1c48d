#include "norm.h"
#include "samebits/launcher.h"

using samebits::def_launcher;
using namespace samebits::norm;

SAMEBITS_FIELDS(Dense, data, dtype);
SAMEBITS_FIELDS(Options, centred, sigmoid, before, after, weight_dtype, weight_offset);
SAMEBITS_FIELDS(Forward, x, residual, gate, weight, bias, options, eps, y, total, stats);
SAMEBITS_FIELDS(Backward, x, gate, grad_y, grad_total, weight, options, stats, grad_x,
                narrow_grad_x, grad_gate, grad_weight, grad_bias, folds, folds_per_block,
                weight_partials, bias_partials);

PYBIND11_MODULE(_C, module) {
  module.def("probe", &samebits::probe);
  def_launcher(module, "normalize", &normalize, "call, aligned");
  def_launcher(module, "normalize_backward", &normalize_backward, "call, aligned");
}
