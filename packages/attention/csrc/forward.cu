#include "forward.cuh"

namespace samebits::attention {

void forward(const Forward& call, Stream stream) {
  if (call.problem.dtype == Dtype::kFloat16) return fwd::launch_forward<__half>(call, stream);
  fwd::launch_forward<__nv_bfloat16>(call, stream);
}

}  // namespace samebits::attention
