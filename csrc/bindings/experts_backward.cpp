#include "bindings/experts.h"
#include "bindings/op.h"
#include "experts/backward/backward.h"

namespace pyops {
namespace {

// Returns the gradients of x and, in fp32, of the routing weights and of both biases.
ExpertsBackwardParams mxfp4_experts_backward(Call& call, const Argument& grad_out, const Argument& x,
                                             const Argument& weights, const Argument& ids, const Argument& order,
                                             const Argument& expert_offsets, const Argument& gate_up_blocks,
                                             const Argument& gate_up_scales, const Argument& gate_up_bias,
                                             const Argument& down_blocks, const Argument& down_scales,
                                             const Argument& down_bias, double alpha, double limit, bool with_biases) {
  const ExpertsParams forward =
      mxfp4_experts(call, x, weights, ids, order, expert_offsets, gate_up_blocks, gate_up_scales, gate_up_bias,
                    down_blocks, down_scales, down_bias, alpha, limit, false);
  grad_out.expect_like(x);
  ExpertsBackwardParams params{.forward = forward, .grad_out = call.contiguous<void>(grad_out, 16)};
  params.grad_weights = call.result<float>(weights.sizes, x);
  if (with_biases) {
    params.grad_gate_up_bias = call.result<float>(gate_up_bias.sizes, x);
    params.grad_down_bias = call.result<float>(down_bias.sizes, x);
  }
  return params;
}

PYOPS_DEFINE_OP(mxfp4_experts_backward, launch_mxfp4_experts_backward, 4,
                "Tensor grad_out, Tensor x, Tensor weights, Tensor ids, Tensor order, Tensor expert_offsets, "
                "Tensor gate_up_blocks, Tensor gate_up_scales, Tensor gate_up_bias, Tensor down_blocks, "
                "Tensor down_scales, Tensor down_bias, float alpha, float limit, bool with_biases")

}  // namespace
}  // namespace pyops
