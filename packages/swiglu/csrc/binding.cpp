#include "samebits/launcher.h"
#include "swiglu.h"

using samebits::def_launcher;
using namespace samebits::swiglu;

SAMEBITS_FIELDS(Options, packed, interleaved, float32_result, eager, alpha, up_offset, limit,
                limit_after_silu);
SAMEBITS_FIELDS(Grads, gate, up);

PYBIND11_MODULE(_C, module) {
  module.def("probe", &samebits::probe);
  def_launcher(module, "activate", &activate, "gate, up, result, options");
  def_launcher(module, "activate_backward", &activate_backward,
               "gate, up, upstream, grads, options");
}
