#include "bindings/op.h"
#include "moe/topk_route.h"

namespace pyops {

inline Status launch(const TopkParams& params, CudaCall& call) { return launch_topk_route(params, call.queue()); }

namespace {

void check_choice(const Argument& logits, int64_t top_k) {
  logits.expect_float();
  logits.expect_rank(2, "[tokens, experts]");
  const int64_t num_experts = logits.sizes[1];
  if (num_experts < 1 || num_experts > kMaxExperts) {
    refuse("logits must have 1 to ", kMaxExperts, " experts, got shape ", describe(logits.sizes));
  }
  if (const int64_t most = std::min<int64_t>(kMaxTopK, num_experts); top_k < 1 || top_k > most) {
    refuse("top_k must be 1 to ", most, " with ", num_experts, " experts, got ", top_k);
  }
}

TopkParams topk_route(const Tensor& logits_tensor, int64_t top_k, bool renormalize, const Tensor& weights_tensor,
                      const Tensor& ids_tensor) {
  const Argument logits("logits", logits_tensor), weights("weights", weights_tensor), ids("ids", ids_tensor);
  check_choice(logits, top_k);
  const int64_t num_tokens = logits.sizes[0], num_experts = logits.sizes[1];
  weights.expect_dtype({ScalarType::Float});
  ids.expect_dtype({ScalarType::Int});
  for (const Argument* output : {&weights, &ids}) {
    output->expect_device_of(logits);
    output->expect_shape({num_tokens, top_k}, "tokens, top_k");
    output->expect_contiguous();
  }

  return {.logits = logits.data,
          .token_stride = logits.strides[0],
          .expert_stride = logits.strides[1],
          .weights = static_cast<float*>(weights.data),
          .ids = static_cast<int32_t*>(ids.data),
          .num_tokens = num_tokens,
          .num_experts = static_cast<int>(num_experts),
          .top_k = static_cast<int>(top_k),
          .renormalize = renormalize,
          .dtype = logits.dtype()};
}

PYOPS_DEFINE_OP(topk_route, "Tensor logits, int top_k, bool renormalize, Tensor(a!) weights, Tensor(b!) ids")

std::tuple<Tensor, Tensor> plain_topk_route(const Tensor& logits_tensor, int64_t top_k, bool renormalize) {
  const Argument logits("logits", logits_tensor);
  check_choice(logits, top_k);
  const int64_t shape[] = {logits.sizes[0], top_k};
  const Tensor weights = new_tensor(shape, aoti_torch_dtype_float32(), logits);
  const Tensor ids = new_tensor(shape, aoti_torch_dtype_int32(), logits);
  topk_route_op::run_on_cuda(logits_tensor, top_k, renormalize, weights, ids);
  return {weights, ids};
}

PYOPS_DEFINE_SHORTCUT(plain_topk_route, "(Tensor logits, int top_k, bool renormalize) -> (Tensor, Tensor)")

}  // namespace
}  // namespace pyops
