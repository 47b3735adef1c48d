// Turns a call's dtype and head size into template arguments.
#pragma once

#include "attention.h"
#include "samebits/launch.cuh"

namespace samebits::attention {

// Calls `body(T{}, head_size)`, where the size is a compile-time constant.
template <typename Body>
void with_type_and_size(const Problem& problem, Body&& body) {
  const auto with_size = [&](auto element) {
    switch (problem.head_size) {
      case 64:
        return body(element, std::integral_constant<int, 64>{});
      case 128:
        return body(element, std::integral_constant<int, 128>{});
      case 256:
        return body(element, std::integral_constant<int, 256>{});
      default:
        throw std::invalid_argument("samebits: no attention kernel has this head size");
    }
  };
  problem.dtype == Dtype::kFloat16 ? with_size(__half{}) : with_size(__nv_bfloat16{});
}

}  // namespace samebits::attention
