#include "structs.h"

SAMEBITS_FIELDS(Logits, rows, vocab_size, cap);
SAMEBITS_FIELDS(Scores, logprob, entropy, logsumexp, sum_p_squared, state);
SAMEBITS_FIELDS(LaunchShape, threads, blocks_per_row);

PYBIND11_MODULE(_C, module) {
  module.def("probe", &samebits::probe);
  module.def("max_blocks_per_row", &max_blocks_per_row);
  def_launcher(module, "score", &score, "logits, targets, options, out, log_softmax, shape");
  def_launcher(module, "score_backward", &score_backward, "logits, targets, state, upstream, grad");
  def_launcher(module, "sum_shard", &sum_shard, "logits, targets, options, with_stats, shard");
  def_launcher(module, "finalize_messages", &finalize_messages, "rows, targets, options, shard");
  def_launcher(module, "merge_messages", &merge_messages,
               "messages, shards, rows, vocab_size, targets, options, out");
}
