// The launchers for vocabulary shards. message.py describes a message.
#pragma once

#include "logprob.h"

namespace samebits::logprob {

struct Shard {
  int start, stop;    // its ids
  int64_t* messages;  // zeros, one a row
  int64_t* parts;     // scratch, `splits` a row
  int splits;
};

// Fills the shard's parts, and the edges and targets' logits of its messages.
void sum_shard(const Logits& logits, const Targets& targets, const RowOptions& options,
               bool with_stats, const Shard& shard, Stream stream);

// Completes the messages from the parts.
void seal_messages(int64_t rows, const Targets& targets, const RowOptions& options,
                   const Shard& shard, Stream stream);

// `messages` is [shards, rows, words]. `vocab_size` is 0 unless the caller knows it.
void merge_messages(const int64_t* messages, int shards, int64_t rows, int vocab_size,
                    const Targets& targets, const RowOptions& options, const Scores& out,
                    Stream stream);

}  // namespace samebits::logprob
