// The checks of the MXFP4 experts, which their backward pass makes too.
#pragma once

#include "bindings/call.h"
#include "experts/experts.h"

namespace pyops {

ExpertsParams mxfp4_experts(Call& call, const Argument& x, const Argument& weights, const Argument& ids,
                            const Argument& order, const Argument& expert_offsets, const Argument& gate_up_blocks,
                            const Argument& gate_up_scales, const Argument& gate_up_bias, const Argument& down_blocks,
                            const Argument& down_scales, const Argument& down_bias, double alpha, double limit,
                            bool batch_invariant);

}  // namespace pyops
