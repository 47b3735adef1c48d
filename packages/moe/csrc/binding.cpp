#include "moe.h"
#include "samebits/launcher.h"

using samebits::def_launcher;
using namespace samebits::moe;

SAMEBITS_FIELDS(Scoring, sigmoid, normalize, scale);
SAMEBITS_FIELDS(Selection, k, groups, top_groups, group_max);
SAMEBITS_FIELDS(Dispatched, rows, offsets, order);
SAMEBITS_FIELDS(SortTables, below, shifts);

PYBIND11_MODULE(_C, module) {
  module.def("probe", &samebits::probe);
  module.attr("MOST_CHOICES_IN_ONE_KERNEL") = kMostChoicesInOneKernel;
  def_launcher(module, "route", &route,
               "logits, bias, replay, weights, experts, scoring, selection");
  def_launcher(module, "route_backward", &route_backward,
               "logits, experts, upstream, grad_logits, scoring");
  def_launcher(module, "dispatch", &dispatch, "x, experts, num_experts, tables, out");
  def_launcher(module, "combine", &combine, "rows, weights, order, result");
  def_launcher(module, "combine_backward", &combine_backward,
               "rows, weights, order, upstream, grad_rows, grad_weights");
}
