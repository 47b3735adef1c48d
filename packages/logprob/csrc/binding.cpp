#include "structs.h"

SAMEBITS_STRUCT(Logits, Rows, int, float);
SAMEBITS_STRUCT(Scores, Address, Address, Address, Address, Address);
SAMEBITS_STRUCT(LaunchShape, int, int);

PYBIND11_MODULE(_C, module) {
  module.def("probe", &samebits::probe);
  module.def("max_blocks_per_row", &max_blocks_per_row);
  module.def("score", &score);
  module.def("sum_shard", &sum_shard);
  module.def("seal_messages", &seal_messages);
  module.def("merge_messages",
             [](Address messages, int shards, int64_t rows, int vocab_size, const Targets& targets,
                const RowOptions& options, const Scores& out, Stream stream) {
               merge_messages(messages, shards, rows, vocab_size, targets, options, out, stream);
             });
  module.def("score_backward",
             [](const Logits& logits, const Targets& targets, Address state,
                const Upstream& upstream, const Rows& grad, samebits::Stream stream) {
               score_backward(logits, targets, state, upstream, grad, stream);
             });
}
