#include "../structs.h"
#include "linear.h"

SAMEBITS_FIELDS(Matrix, data, dtype, rows, columns, stride);
SAMEBITS_FIELDS(Plan, clusters, cluster_size, splits, group_m);
SAMEBITS_FIELDS(Projection, hidden, weight, bias, scale);
SAMEBITS_FIELDS(Allowed, ids, per_row, first_id, bits, words);

PYBIND11_MODULE(_C, module) {
  module.def("probe", [](int device) {
    const std::string error = samebits::probe(device);
    return error.empty() ? error : error + "; the head's kernels run only on Hopper";
  });
  def_launcher(module, "project", &project, "projection, logits, plan");
  def_launcher(module, "multiply", &multiply, "a, transposed, b, out, resume, plan");
  def_launcher(module, "sum_products", &sum_products,
               "projection, allowed, cap, targets, options, with_stats, shard, plan");
  def_launcher(module, "logits_gradient", &logits_gradient,
               "projection, allowed, cap, targets, first_id, states, upstream, grad, plan");
}
