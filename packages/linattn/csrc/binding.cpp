#include "samebits/binding.h"

#include <pybind11/stl.h>

#include <array>

#include "linattn.h"

using samebits::Address;
using samebits::Dtype;
using samebits::Stream;
using namespace samebits::linattn;

namespace {

void append(const Call& call, const Cache& cache, const Scan& scan, Stream stream) {
  plan(call, {}, stream);
  scan_forward(call, cache, scan, stream);
  if (!scan_holds(call, cache)) hold_open_chunks(call, cache, stream);
}

// An `append` that is repeated with other addresses: those of `repeats.FIELDS`, then the cache's.
struct AppendLauncher {
  std::tuple<Call, Cache, Scan> known;

  void operator()(const std::array<Address, 16>& addresses, Address output, Address malformed,
                  Stream stream) const {
    auto [call, cache, scan] = known;
    const Address* next = addresses.data();
    const auto fill = [&](auto*&... pointers) { ((pointers = *next++), ...); };
    fill(call.q.data, call.k.data, call.v.data, call.g.data, call.b.data, call.w.data);
    fill(call.offsets.data, call.gate.log_rate.data, call.gate.bias.data, cache.slots.data);
    fill(scan.first, cache.lengths, cache.k.data, cache.v.data, cache.g.data, cache.b.data);
    scan.input.data = call.v.data, scan.output.data = output, call.malformed = malformed;
    append(call, cache, scan, stream);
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
SAMEBITS_STRUCT(Cache, Address, int64_t, Array, int, Tokens, Tokens, Tokens, Tokens);
SAMEBITS_STRUCT(Checkpoints, Address, Address, int);
SAMEBITS_STRUCT(Saved, Address, Address);
SAMEBITS_STRUCT(Scan, Address, int64_t, Address, Tokens, Tokens, Saved, Checkpoints);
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
  module.def("append_launcher", [](const Call& call, const Cache& cache, const Scan& scan) {
    return pybind11::cpp_function(AppendLauncher{{call, cache, scan}});
  });
  module.def("scan_backward", &scan_backward);
  module.def("key_gradients", &key_gradients);
  module.def("finish_gates", &finish_gates);
  module.def("finish_values", &finish_values);
  module.def("fill_tail", &fill_tail);
}
