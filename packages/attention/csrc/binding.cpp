#include "backward.h"
#include "forward.h"
#include "samebits/launcher.h"

using samebits::def_launcher;
using namespace samebits::attention;

SAMEBITS_FIELDS(Heads, data, batch_stride, row_stride, head_stride);
SAMEBITS_FIELDS(Indices, data, dtype, stride);
SAMEBITS_FIELDS(Sequences, count, packed, query_rows, key_rows, query_starts, query_ends,
                key_starts, key_ends);
SAMEBITS_FIELDS(Problem, q, k, v, dtype, heads, kv_heads, head_size, sequences, causal, window,
                scale, softcap, sinks, sinks_dtype);
SAMEBITS_FIELDS(Pages, table, count, size);
SAMEBITS_FIELDS(PrefillPlan, ctas, tile_heads, tile_tokens);
SAMEBITS_FIELDS(DecodePlan, query_tiles, cluster, lookahead);
SAMEBITS_FIELDS(Workspace, next_item, totals, slots, partials, splits, split_count);
SAMEBITS_FIELDS(Forward, problem, dropped_keys, pages, result, lse);
SAMEBITS_FIELDS(BackwardWorkspace, delta, dq_sums, dkv_sums, work_ends, counters, dq_counters,
                dkv_counters);
SAMEBITS_FIELDS(Backward, problem, batches, upstream, result, lse, grad_q, grad_k, grad_v,
                grad_sinks, workspace, chunk_steps, multiprocessors);

PYBIND11_MODULE(_C, module) {
  module.def("probe", &samebits::probe);
  def_launcher(module, "prefill", &launch_prefill, "call, plan, workspace");
  def_launcher(module, "decode", &launch_decode, "call, plan");
  def_launcher(module, "backward", &backward, "call");
}
