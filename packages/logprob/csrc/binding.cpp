#include "samebits/binding.h"

#include "logprob.h"

using samebits::Address;
using samebits::Rows;
using namespace samebits::logprob;

SAMEBITS_STRUCT(Logits, Rows, int, float);
SAMEBITS_STRUCT(Targets, Address, bool, int64_t, int64_t);
SAMEBITS_STRUCT(RowOptions, Address, Address, float);
SAMEBITS_STRUCT(Scores, Address, Address, Address, Address, Address);
SAMEBITS_STRUCT(LaunchShape, int, int);
SAMEBITS_STRUCT(Upstream, Address, Address, Address, Address, Rows, Address);

PYBIND11_MODULE(_C, module) {
  module.def("probe", &samebits::probe);
  module.def("max_blocks_per_row", &max_blocks_per_row);
  module.def("score", &score);
  module.def("score_backward",
             [](const Logits& logits, const Targets& targets, Address state,
                const Upstream& upstream, const Rows& grad, samebits::Stream stream) {
               score_backward(logits, targets, state, upstream, grad, stream);
             });
}
