// The launchers and their arguments. Absent tensors are null pointers.
#pragma once

#include "samebits/types.h"

namespace samebits::swiglu {

// The fields that follow the tensors in a call: see samebits/swiglu/calls.py.
struct Options {
  bool packed, interleaved, float32_result, eager;
  float alpha, up_offset, limit;
  bool limit_after_silu;
};

// Contiguous, and shaped like the inputs. A packed input's whole gradient goes to `gate`.
struct Grads {
  void *gate, *up;
};

// `result` is contiguous.
void activate(const Rows& gate, const Rows& up, void* result, const Options& options,
              Stream stream);

void activate_backward(const Rows& gate, const Rows& up, const Rows& upstream, const Grads& grads,
                       const Options& options, Stream stream);

}  // namespace samebits::swiglu
