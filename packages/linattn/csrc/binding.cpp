#include "samebits/binding.h"

#include <pybind11/stl.h>

#include <array>

#include "linattn.h"

using samebits::Address;
using samebits::Dtype;
using samebits::Stream;
using namespace samebits::linattn;

namespace {

// A Cache, as Python passes it. The held rows are dense: `[slots, kChunk, heads, width]`.
struct Pools {
  int64_t* lengths;
  Array slots;
  int slot_count;
  char *k, *v, *g, *b;

  Cache for_call(const Call& call) const {
    const auto dense = [](char* data, Dtype dtype, int64_t heads, int width) {
      return Tokens(data, dtype, kChunk * heads * width, heads * width, width);
    };
    const Sizes& sizes = call.sizes;
    return {lengths,
            slots,
            slot_count,
            dense(k, call.k.dtype, sizes.key_heads, sizes.key_dim),
            dense(v, call.v.dtype, sizes.heads, sizes.value_dim),
            dense(g, Dtype::kFloat32, sizes.heads, call.rule == Rule::kGdn ? 1 : sizes.key_dim),
            call.rule == Rule::kGdn2 ? dense(b, Dtype::kFloat16, sizes.heads, sizes.key_dim)
                                     : dense(b, Dtype::kFloat32, sizes.heads, 1)};
  }
};

void append(const Call& call, const Pools& pools, const Scan& scan, Stream stream) {
  const Cache cache = pools.for_call(call);
  plan(call, {}, stream);
  scan_forward(call, cache, scan, stream);
  if (!scan_holds(call, cache)) hold_open_chunks(call, cache, stream);
}

// An `append` that is repeated with other addresses: those of `repeats.FIELDS`, then the cache's.
struct AppendLauncher {
  std::tuple<Call, Pools, Scan> known;

  void operator()(const std::array<Address, 16>& addresses, Address output, Address malformed,
                  Stream stream) const {
    auto [call, pools, scan] = known;
    const Address* next = addresses.data();
    const auto fill = [&](auto*&... pointers) { ((pointers = *next++), ...); };
    fill(call.q.data, call.k.data, call.v.data, call.g.data, call.b.data, call.w.data);
    fill(call.offsets.data, call.gate.log_rate.data, call.gate.bias.data, pools.slots.data);
    fill(scan.first, pools.lengths, pools.k, pools.v, pools.g, pools.b);
    scan.input.data = call.v.data, scan.output.data = output, call.malformed = malformed;
    append(call, pools, scan, stream);
  }
};

}  // namespace

SAMEBITS_ENUM(Rule);
SAMEBITS_ENUM(GateKind);
SAMEBITS_STRUCT(Array, Address, Dtype);
SAMEBITS_STRUCT(Tokens, Address, Dtype, int64_t, int64_t, int64_t);
SAMEBITS_STRUCT(Sizes, int, int, int, int, int, int, int);
SAMEBITS_STRUCT(Gate, GateKind, float, Array, Array);
SAMEBITS_STRUCT(Call, Rule, Sizes, Tokens, Tokens, Tokens, Tokens, Tokens, Tokens, Array, Address,
                Gate, float, bool, float);
SAMEBITS_STRUCT(Pools, Address, Array, int, Address, Address, Address, Address);
SAMEBITS_STRUCT(Checkpoints, Address, Address, int);
SAMEBITS_STRUCT(Saved, Address, Address);
SAMEBITS_STRUCT(Scan, Address, Address, Tokens, Tokens, Saved, Checkpoints);
SAMEBITS_STRUCT(KeyGradients, Saved, Address, Tokens, Tokens, Tokens, Tokens, Tokens, Tokens, int,
                Address);
SAMEBITS_STRUCT(GateGradients, Address, Address, Array, Array, Array);

PYBIND11_MODULE(_C, module) {
  module.attr("WIDEST") = kWidest;
  module.attr("GATE_TILE") = kGateTile;
  module.attr("GROUP_SUMS") = kGroupSums;
  module.def("probe", &samebits::probe);
  module.def("plan", [](const Call& call, Stream stream) { plan(call, {}, stream); });
  module.def("attend", [](const Call& call, const Scan& scan, Stream stream) {
    plan(call, scan.checkpoints, stream);
    scan_forward(call, {}, scan, stream);
  });
  module.def("append", &append);
  module.def("append_launcher", [](const Call& call, const Pools& pools, const Scan& scan) {
    return pybind11::cpp_function(AppendLauncher{{call, pools, scan}});
  });
  module.def("scan_backward", &scan_backward);
  module.def("key_gradients", &key_gradients);
  module.def("finish_gates", &finish_gates);
  module.def("finish_values", &finish_values);
  module.def("fill_tail", &fill_tail);
}
