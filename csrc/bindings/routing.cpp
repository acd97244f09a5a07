#include "routing/routing.h"
#include "bindings/norm.h"
#include "bindings/op.h"

namespace pyops {

struct SortCall {
  Routing routing;
  Copies copies;
};

inline Status launch(const TopkParams& params, CudaCall& call) {
  return launch_topk_route(params, call, call.stream());
}
inline Status launch(const SortCall& sort, CudaCall& call) {
  return launch_sort_routing(sort.routing, call, call.stream());
}
inline Status launch(const RouteParams& params, CudaCall& call) { return launch_route(params, call, call.stream()); }

namespace {

Matrix as_matrix(const Argument& argument) { return {argument.data, argument.strides[0], argument.strides[1]}; }

void add_sort(Results& results, Routing& routing, const Argument& input) {
  const int64_t num_slots = routing.num_tokens * routing.top_k, num_offsets = routing.num_experts + 1;
  if (num_slots >= kMaxSlots) {
    refuse("a sort must have fewer than 2**30 ids, got shape [", routing.num_tokens, ", ", routing.top_k, "]");
  }
  routing.order = results.add<int32_t>({&num_slots, 1}, input);
  routing.expert_offsets = results.add<int32_t>({&num_offsets, 1}, input);
}

// `input` has a row for each token, and `experts` one of them at each index of dimension `dim`.
Routing add_routing(Results& results, const Argument& input, const Argument& experts, int dim, int64_t top_k,
                    bool renormalize, bool sort) {
  const int64_t num_experts = experts.sizes[dim], shape[] = {input.sizes[0], top_k};
  if (num_experts < 1 || num_experts > kMaxExperts) {
    refuse(experts.name, " must have 1 to ", kMaxExperts, " experts, got shape ", describe(experts.sizes));
  }
  if (const int64_t most = std::min<int64_t>(kMaxTopK, num_experts); top_k < 1 || top_k > most) {
    refuse("top_k must be 1 to ", most, " with ", num_experts, " experts, got ", top_k);
  }
  Routing routing{.weights = results.add<float>(shape, input),
                  .ids = results.add<int32_t>(shape, input),
                  .num_tokens = input.sizes[0],
                  .num_experts = static_cast<int>(num_experts),
                  .top_k = static_cast<int>(top_k),
                  .renormalize = renormalize};
  if (sort) add_sort(results, routing, input);
  return routing;
}

TopkParams topk_route(Results& results, const Tensor& logits_tensor, int64_t top_k, bool renormalize, bool sort) {
  const Argument logits("logits", logits_tensor);
  logits.expect_float();
  logits.expect_rank(2, "[tokens, experts]");
  return {.routing = add_routing(results, logits, logits, 1, top_k, renormalize, sort),
          .logits = as_matrix(logits),
          .dtype = logits.dtype()};
}

SortCall sort_routing(Results& results, const Tensor& weights_tensor, const Tensor& ids_tensor, int64_t num_experts) {
  const Argument weights("weights", weights_tensor), ids("ids", ids_tensor);
  ids.expect_dtype({ScalarType::Int});
  ids.expect_rank(2, "[tokens, top_k]");
  if (ids.sizes[1] < 1 || ids.sizes[1] > kMaxTopK) {
    refuse("ids must have 1 to ", kMaxTopK, " ids for each token, got shape ", describe(ids.sizes));
  }
  weights.expect_dtype({ScalarType::Float});
  weights.expect_device_of(ids);
  weights.expect_shape(ids.sizes, "that of ids");
  if (num_experts < 1 || num_experts > kMaxExperts) {
    refuse("num_experts must be 1 to ", kMaxExperts, ", got ", num_experts);
  }
  SortCall call{.routing = {.num_tokens = ids.sizes[0],
                            .num_experts = static_cast<int>(num_experts),
                            .top_k = static_cast<int>(ids.sizes[1])}};
  add_sort(results, call.routing, ids);
  call.routing.ids = call.copies.contiguous<int32_t>(ids);
  return call;
}

RouteParams route(Results& results, const Tensor& x_tensor, const Tensor& weight_tensor,
                  const OptionalTensor& bias_tensor, int64_t top_k, bool renormalize, bool sort, bool batch_invariant) {
  const Argument x("x", x_tensor), weight("weight", weight_tensor);
  x.expect_float();
  x.expect_rank(2, "[tokens, hidden]");
  weight.expect_device_of(x);
  weight.expect_dtype({x.scalar_type});
  weight.expect_rank(2, "[experts, hidden]");
  const int64_t num_experts = weight.sizes[0];
  weight.expect_shape({num_experts, x.sizes[1]}, "experts, and the hidden size of x");
  RouteParams params{.x = as_matrix(x),
                     .weight = as_matrix(weight),
                     .hidden = x.sizes[1],
                     .dtype = x.dtype(),
                     .batch_invariant = batch_invariant};
  if (const auto bias = optional_argument("bias", bias_tensor)) {
    bias->expect_device_of(x);
    bias->expect_dtype({x.scalar_type, ScalarType::Float});
    bias->expect_shape({num_experts}, "the experts of weight");
    params.bias = bias->data, params.bias_stride = bias->strides[0], params.bias_dtype = bias->dtype();
  }
  params.routing = add_routing(results, x, weight, 0, top_k, renormalize, sort);
  return params;
}

RouteParams add_norm_route(Results& results, const Tensor& x_tensor, const Tensor& residual_tensor,
                           const Tensor& norm_weight, double eps, const Tensor& weight, const OptionalTensor& bias,
                           int64_t top_k, bool renormalize, bool sort, bool batch_invariant) {
  const Argument x("x", x_tensor), residual("residual", residual_tensor), out = results.out_laid_out_as(x, x_tensor);
  RouteParams params = route(results, x_tensor, weight, bias, top_k, renormalize, sort, batch_invariant);
  params.norm = describe_norm(x, residual, {"norm_weight", norm_weight}, eps, false, out);
  for (const Argument* written : {&residual, &out}) {
    written->expect_apart_from({"weight", weight});
    if (bias) written->expect_apart_from({"bias", *bias});
  }
  return params;
}

PYOPS_DEFINE_OP(topk_route, 4, "Tensor logits, int top_k, bool renormalize, bool sort")
PYOPS_DEFINE_OP(sort_routing, 2, "Tensor weights, Tensor ids, int num_experts")
PYOPS_DEFINE_OP(route, 4,
                "Tensor x, Tensor weight, Tensor? bias, int top_k, bool renormalize, bool sort, bool batch_invariant")
PYOPS_DEFINE_OP_WITH_OUT(add_norm_route, 5,
                         "Tensor x, Tensor(a!) residual, Tensor norm_weight, float eps, Tensor weight, Tensor? bias, "
                         "int top_k, bool renormalize, bool sort, bool batch_invariant")

}  // namespace
}  // namespace pyops
