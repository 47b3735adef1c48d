#include "binding/backward.h"
#include "binding/decode.h"
#include "binding/scans.h"

PYBIND11_MODULE(_C, module) {
  module.def("probe", &samebits::probe);
  bind_scans(module);
  bind_decode(module);
  bind_backward(module);
}
