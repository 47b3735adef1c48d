#include "rotary.h"
#include "samebits/launcher.h"

using samebits::def_launcher;
using namespace samebits::rotary;

SAMEBITS_FIELDS(Tokens, first_heads, heads, head_stride);
SAMEBITS_FIELDS(Rotation, x, cos, sin, result, interleaved, inverse);
SAMEBITS_FIELDS(Pool, data, page_stride, row_stride, head_stride);
SAMEBITS_FIELDS(Write, k, v, key_pages, value_pages, pages, page_size, slots, slots_dtype);

PYBIND11_MODULE(_C, module) {
  module.def("probe", &samebits::probe);
  module.attr("standalone") = true;  // it serves GPUs that attention's extension doesn't
  def_launcher(module, "rope", &rope, "rotation");
  def_launcher(module, "write_kv", &write_kv, "write");
}
