// Turns a call's dtype and rule into template arguments.
#pragma once

#include "linattn.h"
#include "samebits/launch.cuh"
#include "samebits/memory.cuh"

namespace samebits::linattn {

template <typename Body>
void with_type(const Call& call, Body&& body) {
  call.k.dtype == Dtype::kFloat16 ? body(__half{}) : body(__nv_bfloat16{});
}

// Calls `body(T{}, rule)`, where `rule()` is a constant.
template <typename Body>
void with_type_and_rule(const Call& call, Body&& body) {
  with_type(call, [&](auto type) {
    switch (call.rule) {
      case Rule::kGdn:
        return body(type, std::integral_constant<Rule, Rule::kGdn>{});
      case Rule::kKda:
        return body(type, std::integral_constant<Rule, Rule::kKda>{});
      case Rule::kGdn2:
        return body(type, std::integral_constant<Rule, Rule::kGdn2>{});
    }
  });
}

// For launch shapes only, never for bits.
inline int multiprocessors(Stream stream) {
  int count;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, stream.device));
  return count;
}

}  // namespace samebits::linattn
