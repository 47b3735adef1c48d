#include "matmul.h"
#include "samebits/launcher.h"

using samebits::def_launcher;
using namespace samebits::matmul;

SAMEBITS_FIELDS(Operand, data, group_stride, mn_stride, k_stride);
SAMEBITS_FIELDS(Offsets, data, dtype, groups);
SAMEBITS_FIELDS(Product, a, b, dtype, m, n, k, offsets, offsets_cut_k, bias, bias_dtype, out,
                out_dtype);
SAMEBITS_FIELDS(Plan, block_m, block_n, cluster_size, clusters, group_m);

PYBIND11_MODULE(_C, module) {
  module.def("probe", &samebits::probe);
  def_launcher(module, "multiply", &multiply, "product, plan");
  def_launcher(module, "multiply_strided", &multiply_strided, "product, plan");
  def_launcher(module, "sum_rows", &sum_rows, "x, dtype, rows, columns, offsets, out");
}
