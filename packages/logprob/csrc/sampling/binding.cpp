#include "samebits/launcher.h"
#include "sampling.h"

using namespace samebits::logprob::sampling;

SAMEBITS_FIELDS(IntegerOption, values, is_int64, number);
SAMEBITS_FIELDS(FloatOption, values, number);
SAMEBITS_FIELDS(Options, seed, position, top_k, temperature, top_p, min_p);
SAMEBITS_FIELDS(Workspace, groups, ids);
SAMEBITS_FIELDS(Drawn, tokens, logprob, filtered_logprob, cutoff);

PYBIND11_MODULE(_C, module) {
  module.def("probe", &samebits::probe);
  samebits::def_launcher(module, "draw", &draw, "logits, options, workspace, out");
}
