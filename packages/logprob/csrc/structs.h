// The structs that both extensions read from Python.
#pragma once

#include "samebits/launcher.h"
#include "shards.h"

using samebits::def_launcher;
using namespace samebits::logprob;

SAMEBITS_FIELDS(Targets, ids, is_int64, per_row, ignore_index);
SAMEBITS_FIELDS(RowOptions, mask, temperatures, temperature);
SAMEBITS_FIELDS(Upstream, logprob, entropy, logsumexp, sum_p_squared, dense, dense_sums);
SAMEBITS_FIELDS(Shard, start, stop, messages, parts, splits);
