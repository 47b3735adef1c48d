#include "gemm.cuh"

namespace samebits::matmul {

void multiply(const Product& product, const Plan& plan, Stream stream) {
  check_plan(product, plan);
  if (product.dtype == Dtype::kBFloat16 && launch_gemm<__nv_bfloat16>(product, plan, stream))
    return;
  if (product.dtype == Dtype::kFloat16 && launch_gemm<__half>(product, plan, stream)) return;
  throw std::invalid_argument("samebits: no kernel has this dtype, layout and tile");
}

}  // namespace samebits::matmul
