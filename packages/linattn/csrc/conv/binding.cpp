#include "conv.h"
#include "samebits/launcher.h"

using samebits::def_launcher;
using namespace samebits::conv;

SAMEBITS_FIELDS(Tokens, data, batch_stride, token_stride);
SAMEBITS_FIELDS(Integers, data, stride, is_int64);
SAMEBITS_FIELDS(Problem, x, dtype, batch, length, channels, weight, bias, float32_weight,
                weight_stride, tap_stride, bias_stride, width, silu, cu_seqlens, sequences);
SAMEBITS_FIELDS(State, data, count, slot_stride, channel_stride, column_stride, columns, slots,
                has_initial_state, has_initial_state_stride);
SAMEBITS_FIELDS(Grads, x, weight, bias, partial_sums);

PYBIND11_MODULE(_C, module) {
  module.def("probe", &samebits::probe);
  module.attr("standalone") = true;  // it runs where the delta rule's extension doesn't
  def_launcher(module, "convolve", &convolve, "problem, state, output");
  def_launcher(module, "convolve_backward", &convolve_backward, "problem, upstream, grads");
}
