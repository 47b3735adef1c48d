// The launchers for vocabulary shards. message.cuh describes a message.
#pragma once

#include "logprob.h"

namespace samebits::logprob {

struct Shard {
  int start, stop;    // its range of token ids
  int64_t* messages;  // one a row, zeroed by the caller
  int64_t* parts;     // scratch: the sums of each of a row's splits
  int splits;
};

// Writes each split's sums to `parts`, and the boundary groups and targets' logits to `messages`.
void sum_shard(const Logits& logits, const Targets& targets, const RowOptions& options,
               bool with_stats, const Shard& shard, Stream stream);

// Merges each row's parts into its message.
void finalize_messages(int64_t rows, const Targets& targets, const RowOptions& options,
                       const Shard& shard, Stream stream);

// `messages` is [shards, rows, words]. `vocab_size` is 0 unless the caller knows it.
void merge_messages(const int64_t* messages, int shards, int64_t rows, int vocab_size,
                    const Targets& targets, const RowOptions& options, const Scores& out,
                    Stream stream);

}  // namespace samebits::logprob
