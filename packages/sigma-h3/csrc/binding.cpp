#include "samebits/binding.h"

#include "sigma_h3.h"

using samebits::Address;
using samebits::Dtype;
using samebits::Rows;
using namespace samebits::sigma_h3;

SAMEBITS_ENUM(Form);
SAMEBITS_ENUM(Kind);
SAMEBITS_STRUCT(Points, int, float, float, float);
SAMEBITS_STRUCT(Schedule, Address, Address, Address, Address);
SAMEBITS_STRUCT(Batch, int64_t, int64_t, bool);
SAMEBITS_STRUCT(Steps, Address, int64_t, Address, bool, bool, int64_t);
SAMEBITS_STRUCT(Timesteps, Address, bool, float, float);
SAMEBITS_STRUCT(Rule, Form, Dtype, Steps, Timesteps);
SAMEBITS_STRUCT(Sde, Kind, float, Steps);
SAMEBITS_STRUCT(Output, Address, Dtype);
SAMEBITS_STRUCT(Transition, Output, Address, Address, Address, Address);

PYBIND11_MODULE(_C, module) {
  module.def("probe", &samebits::probe);
  module.def("build_schedule", &build_schedule);
  module.def("update", &update);
  module.def("update_backward", &update_backward);
  module.def("transition", &transition);
  module.def("transition_backward",
             [](const Batch& batch, const Sde& sde, const Rows& scored, const Rows& mean,
                const Rows& grad_mean, Address grad_logprob, const Output& grad_sample,
                const Output& grad_velocity, samebits::Stream stream) {
               transition_backward(batch, sde, scored, mean, grad_mean, grad_logprob, grad_sample,
                                   grad_velocity, stream);
             });
}
