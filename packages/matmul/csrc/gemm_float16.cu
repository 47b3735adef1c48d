#include "gemm.cuh"

namespace samebits::matmul {

template bool launch_gemm<__half>(const Product&, const Plan&, Stream);

}  // namespace samebits::matmul
