// The launchers and their arguments. Optional tensors are null pointers.
#pragma once

#include "samebits/types.h"

namespace samebits::sigma_h3 {

// As FORMS and KINDS in contract.py.
enum class Form : int { kBlend, kVelocity, kStochastic, kScaleNoise };
enum class Kind : int { kFlowGrpo, kDanceGrpo, kCps };

struct Points {
  int count;
  float step, a, b;
};

struct Schedule {
  float *sigmas, *timesteps;
  int* length;       // null if the points are known to differ
  int* tile_counts;  // scratch, one for each tile but the last
};

// `samples` runs of `size` values. If dense, each run is one row of every input.
struct Batch {
  int64_t samples, size;
  bool dense;
};

// Where in the schedule each sample is.
struct Steps {
  const float* sigmas;
  int64_t count;
  const void* indices;  // replaces `index`
  bool is_int64, per_sample;
  int64_t index;
};

// scale_noise's weights.
struct Timesteps {
  const float* values;  // replaces the two below
  bool per_sample;
  float sample_weight, noise_weight;
};

struct Rule {
  Form form;
  Dtype sample_dtype;
  Steps steps;
  Timesteps timesteps;
};

struct Sde {
  Kind kind;
  float level;  // `noise_parameter` in contract.py
  Steps steps;
};

// A contiguous tensor.
struct Output {
  void* data;
  Dtype dtype;
};

struct Transition {
  Output drawn;  // null in a replay
  float *logprob, *mean, *std;
  float* tile_sums;  // scratch, one a tile
};

void build_schedule(const Points& points, const Schedule& out, Stream stream);

void update(const Batch& batch, const Rule& rule, const Rows& sample, const Rows& velocity,
            const Rows& noise, const Output& out, Stream stream);

void update_backward(const Batch& batch, const Rule& rule, const Rows& grad,
                     const Output& grad_sample, const Output& grad_velocity,
                     const Output& grad_noise, Stream stream);

// `given` is the noise, or in a replay the next sample.
void transition(const Batch& batch, const Sde& sde, const Rows& sample, const Rows& velocity,
                const Rows& given, const Transition& out, Stream stream);

void transition_backward(const Batch& batch, const Sde& sde, const Rows& scored, const Rows& mean,
                         const Rows& grad_mean, const float* grad_logprob,
                         const Output& grad_sample, const Output& grad_velocity, Stream stream);

}  // namespace samebits::sigma_h3
