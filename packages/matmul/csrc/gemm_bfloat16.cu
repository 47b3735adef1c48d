#include "gemm.cuh"

namespace samebits::matmul {

template bool launch_gemm<__nv_bfloat16>(const Product&, const Plan&, Stream);

}  // namespace samebits::matmul
