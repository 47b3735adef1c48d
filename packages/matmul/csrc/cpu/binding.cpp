// `_cpu.kernels`: the builds of `multiply` that this CPU can run, the fastest first.
#include <pybind11/pybind11.h>

#include <utility>

#include "multiply.h"

namespace samebits::matmul::cpu {
namespace {

namespace py = pybind11;
using Pair = std::pair<int64_t, int64_t>;

template <int kLanes>
py::cpp_function kernel() {
  const auto run = [](uintptr_t a, Pair a_strides, uintptr_t b, Pair b_strides, int dtype,
                      uintptr_t bias, uintptr_t out, bool float32_out, Pair out_shape, int64_t k,
                      int threads) {
    multiply<kLanes>({{reinterpret_cast<const void*>(a), a_strides.first, a_strides.second},
                      {reinterpret_cast<const void*>(b), b_strides.first, b_strides.second},
                      static_cast<Dtype>(dtype),
                      reinterpret_cast<const float*>(bias),
                      reinterpret_cast<void*>(out),
                      float32_out,
                      out_shape.first,
                      out_shape.second,
                      k,
                      threads});
  };
  return py::cpp_function(run, py::call_guard<py::gil_scoped_release>());
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  py::list kernels;
#ifdef WITH_AVX
  if (__builtin_cpu_supports("avx512f")) kernels.append(kernel<16>());
  if (__builtin_cpu_supports("avx2")) kernels.append(kernel<8>());
#endif
  kernels.append(kernel<4>());
  module.attr("kernels") = kernels;
}

}  // namespace samebits::matmul::cpu
