#include "attention.h"
#include "samebits/launcher.h"

using samebits::def_launcher;
using namespace samebits::attention;

SAMEBITS_FIELDS(Heads, data, batch_stride, row_stride, head_stride);
SAMEBITS_FIELDS(Indices, data, dtype, stride);
SAMEBITS_FIELDS(Sequences, count, packed, query_rows, key_rows, query_starts, query_ends,
                key_starts, key_ends);
SAMEBITS_FIELDS(Problem, q, k, v, dtype, heads, kv_heads, head_size, sequences, causal, window,
                scale, softcap, sinks, sinks_dtype);

PYBIND11_MODULE(_C, module) { module.def("probe", &samebits::probe); }
