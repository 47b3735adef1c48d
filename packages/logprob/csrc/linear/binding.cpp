#include "../structs.h"
#include "linear.h"

SAMEBITS_STRUCT(Matrix, Address, samebits::Dtype, int64_t, int64_t, int64_t);
SAMEBITS_STRUCT(Plan, int, int, int, int);
SAMEBITS_STRUCT(Projection, Matrix, Matrix, Address, float);
SAMEBITS_STRUCT(Allowed, Address, int64_t, int64_t, Address, int);

PYBIND11_MODULE(_C, module) {
  module.def("probe", [](int device) {
    const std::string error = samebits::probe(device);
    return error.empty() ? error : error + "; the head's kernels run only on Hopper";
  });
  module.def("project", &project);
  module.def("multiply", &multiply);
  module.def("sum_products", &sum_products);
  module.def("logits_gradient",
             [](const Projection& projection, const Allowed& allowed, float cap,
                const Targets& targets, int first_id, Address states, const Upstream& upstream,
                const Matrix& grad, const Plan& plan, Stream stream) {
               logits_gradient(projection, allowed, cap, targets, first_id, states, upstream, grad,
                               plan, stream);
             });
}
