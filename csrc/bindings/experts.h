// The checks of the MXFP4 experts, which their backward pass makes too.
#pragma once

#include "bindings/call.h"
#include "experts/experts.h"

namespace pyops {

ExpertsParams mxfp4_experts(Call& call, const Tensor& x, const Tensor& weights, const Tensor& ids, const Tensor& order,
                            const Tensor& expert_offsets, const Tensor& gate_up_blocks, const Tensor& gate_up_scales,
                            const Tensor& gate_up_bias, const Tensor& down_blocks, const Tensor& down_scales,
                            const Tensor& down_bias, double alpha, double limit, bool batch_invariant);

}  // namespace pyops
