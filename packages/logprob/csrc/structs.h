// The structs that both extensions read from Python.
#pragma once

#include "samebits/binding.h"
#include "shards.h"

using samebits::Address;
using samebits::Rows;
using samebits::Stream;
using namespace samebits::logprob;

SAMEBITS_STRUCT(Targets, Address, bool, int64_t, int64_t);
SAMEBITS_STRUCT(RowOptions, Address, Address, float);
SAMEBITS_STRUCT(Upstream, Address, Address, Address, Address, Rows, Address);
SAMEBITS_STRUCT(Shard, int, int, Address, Address, int);
