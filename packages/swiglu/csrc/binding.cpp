#include "samebits/binding.h"

#include "swiglu.h"

using samebits::Address;
using samebits::Dtype;
using samebits::Rows;
using samebits::Stream;
using namespace samebits::swiglu;

SAMEBITS_STRUCT(Options, bool, bool, bool, bool, float, float, float, bool);
SAMEBITS_STRUCT(Grads, Address, Address);

PYBIND11_MODULE(_C, module) {
  module.def("probe", &samebits::probe);
  module.def("activate",
             [](const Rows& gate, const Rows& up, Address result, const Options& options,
                Stream stream) { activate(gate, up, result, options, stream); });
  // A small call's time is the host's, and describing rows costs less here than in Python.
  module.def("activate_contiguous",
             [](Address gate, Address up, Dtype dtype, int64_t elements, int64_t width,
                Address result, const Options& options, Stream stream) {
               const int64_t count = elements / width;
               activate({gate, dtype, count, width, count, 1, width, 0, 0},
                        {up, dtype, count, width, count, 1, width, 0, 0}, result, options, stream);
             });
  module.def("activate_backward", &activate_backward);
}
