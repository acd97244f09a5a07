#include "bindings/experts.h"

#include <cmath>

#include "bindings/op.h"
#include "routing/routing.h"

namespace pyops {
namespace {

void expect(const Argument& argument, ScalarType type, std::initializer_list<int64_t> shape, const char* meaning,
            const Argument& x, const Argument& out) {
  argument.expect(x, {type}, shape, meaning);
  out.expect_apart_from(argument);
}

Projection describe_projection(Call& call, const Argument& blocks, const Argument& scales, const Argument& bias,
                               int64_t num_experts, int64_t num_rows, int64_t num_blocks, const Argument& x,
                               const Argument& out) {
  expect(blocks, ScalarType::Byte, {num_experts, num_rows, num_blocks, kBlockBytes}, "experts, out, in / 32, 16", x,
         out);
  expect(scales, ScalarType::Byte, {num_experts, num_rows, num_blocks}, "experts, out, in / 32", x, out);
  bias.expect_dtype(kFloats);
  expect(bias, bias.scalar_type, {num_experts, num_rows}, "experts, out", x, out);
  return {.blocks = call.contiguous<uint8_t>(blocks, 16),
          .scales = call.contiguous<uint8_t>(scales, 16),
          .bias = call.contiguous<void>(bias),
          .bias_dtype = bias.dtype(),
          .num_rows = static_cast<int>(num_rows),
          .num_blocks = static_cast<int>(num_blocks)};
}

}  // namespace

ExpertsParams mxfp4_experts(Call& call, const Argument& x, const Argument& routing_weights, const Argument& routing_ids,
                            const Argument& routing_order, const Argument& expert_offsets,
                            const Argument& gate_up_blocks, const Argument& gate_up_scales,
                            const Argument& gate_up_bias, const Argument& down_blocks, const Argument& down_scales,
                            const Argument& down_bias, double alpha, double limit, bool batch_invariant) {
  const Argument out = call.out(x);
  down_blocks.expect_rank(4, "[experts, hidden, width / 32, 16]");
  const int64_t num_experts = down_blocks.sizes[0], hidden = down_blocks.sizes[1], width_blocks = down_blocks.sizes[2];
  if (num_experts < 1 || num_experts > kMaxExperts || hidden < 1 || hidden % kBlockValues != 0 || width_blocks < 1) {
    refuse("down_blocks must hold 1 to ", kMaxExperts, " experts, whose sizes are positive multiples of ", kBlockValues,
           ", got shape ", describe(down_blocks.sizes));
  }
  x.expect_device_of(down_blocks);
  x.expect_tensor_core_dtype();
  x.expect_rank(2, "[tokens, hidden]");
  const int64_t num_tokens = x.sizes[0];
  x.expect_shape({num_tokens, hidden}, "tokens, and the experts' hidden size");
  out.expect_like(x);
  out.expect_contiguous();
  if (out.is_cuda()) out.expect_vector_rows();
  out.expect_same_as_or_apart_from(x);  // only the last kernel writes it
  if (!std::isfinite(alpha)) refuse("alpha must be a finite number, got ", alpha);
  if (!(limit > 0)) refuse("limit must be a positive number, got ", limit);

  const Argument weights = routing_weights.named("routing.weights"), ids = routing_ids.named("routing.ids");
  const Argument order = routing_order.named("routing.order"), offsets = expert_offsets.named("routing.expert_offsets");
  ids.expect_rank(2, "[tokens, top_k]");
  const int64_t top_k = ids.sizes[1];
  expect(ids, ScalarType::Int, {num_tokens, top_k}, "the tokens of x, top_k", x, out);
  if (top_k < 1 || top_k > kMaxTopK || ids.numel >= kMaxSlots) {
    refuse("routing.ids must have 1 to ", kMaxTopK, " ids for each token and fewer than 2**30 in all, got shape ",
           describe(ids.sizes));
  }
  expect(weights, ScalarType::Float, {num_tokens, top_k}, "that of routing.ids", x, out);
  expect(order, ScalarType::Int, {ids.numel}, "tokens * top_k", x, out);
  expect(offsets, ScalarType::Int, {num_experts + 1}, "experts + 1", x, out);

  return {
      .x = call.contiguous<void>(x, 16),
      .weights = call.contiguous<float>(weights),
      .ids = call.contiguous<int32_t>(ids),
      .order = call.contiguous<int32_t>(order),
      .expert_offsets = call.contiguous<int32_t>(offsets),
      .out = out.data,
      .gate_up = describe_projection(call, gate_up_blocks, gate_up_scales, gate_up_bias, num_experts,
                                     2 * kBlockValues * width_blocks, hidden / kBlockValues, x, out),
      .down = describe_projection(call, down_blocks, down_scales, down_bias, num_experts, hidden, width_blocks, x, out),
      .num_tokens = static_cast<int>(num_tokens),
      .num_slots = static_cast<int>(ids.numel),
      .top_k = FastDivmod(static_cast<int>(top_k)),
      .num_experts = static_cast<int>(num_experts),
      .alpha = static_cast<float>(alpha),
      .limit = static_cast<float>(limit),
      .dtype = x.dtype(),
      .batch_invariant = batch_invariant};
}

PYOPS_DEFINE_OP_WITH_OUT(
    mxfp4_experts, launch_mxfp4_experts, 1,
    "Tensor x, Tensor weights, Tensor ids, Tensor order, Tensor expert_offsets, Tensor gate_up_blocks, "
    "Tensor gate_up_scales, Tensor gate_up_bias, Tensor down_blocks, Tensor down_scales, Tensor down_bias, "
    "float alpha, float limit, bool batch_invariant")

}  // namespace pyops
