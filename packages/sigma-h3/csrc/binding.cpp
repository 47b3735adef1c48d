#include "samebits/launcher.h"
#include "sigma_h3.h"

using samebits::def_launcher;
using namespace samebits::sigma_h3;

SAMEBITS_FIELDS(Points, count, step, a, b);
SAMEBITS_FIELDS(Schedule, sigmas, timesteps, length, tile_counts);
SAMEBITS_FIELDS(Batch, samples, size, dense);
SAMEBITS_FIELDS(Steps, sigmas, count, indices, is_int64, per_sample, index);
SAMEBITS_FIELDS(Timesteps, values, per_sample, sample_weight, noise_weight);
SAMEBITS_FIELDS(Rule, form, sample_dtype, steps, timesteps);
SAMEBITS_FIELDS(Sde, kind, level, steps);
SAMEBITS_FIELDS(Output, data, dtype);
SAMEBITS_FIELDS(Transition, drawn, logprob, mean, std, tile_sums);

PYBIND11_MODULE(_C, module) {
  module.def("probe", &samebits::probe);
  def_launcher(module, "build_schedule", &build_schedule, "points, out");
  def_launcher(module, "update", &update, "batch, rule, sample, velocity, noise, out");
  def_launcher(module, "update_backward", &update_backward,
               "batch, rule, grad, grad_sample, grad_velocity, grad_noise");
  def_launcher(module, "transition", &transition, "batch, sde, sample, velocity, given, out");
  def_launcher(module, "transition_backward", &transition_backward,
               "batch, sde, scored, mean, grad_mean, grad_logprob, grad_sample, grad_velocity");
}
