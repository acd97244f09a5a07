#pragma once

#include "experts/experts.h"

namespace pyops {

// Every tensor is contiguous, and grad_out starts on 16 bytes.
struct ExpertsBackwardParams {
  ExpertsParams forward;  // whose `out` receives the gradient of x
  const void* grad_out;
  float* grad_weights;
  float* grad_gate_up_bias;  // both or neither
  float* grad_down_bias;

  // The launcher's scratch.
  void* grad_gate_up;   // [positions, 2 * width], in the dtype of x
  float* terms;         // [slots, hidden]: each slot's part of the gradient of x
  float* weight_terms;  // [slots, width / 64, rounded up]: each tile's part of the gradient of a routing weight
};

Status launch_mxfp4_experts_backward(ExpertsBackwardParams params, Stream stream);

}  // namespace pyops
