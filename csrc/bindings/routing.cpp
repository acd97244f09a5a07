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

using OptionalTensor = const std::optional<Tensor>&;

// `experts` is a tensor with one of them at each index of dimension `dim`.
void check_top_k(const Argument& experts, int dim, int64_t top_k) {
  const int64_t num_experts = experts.sizes[dim];
  if (num_experts < 1 || num_experts > kMaxExperts) {
    refuse(experts.name, " must have 1 to ", kMaxExperts, " experts, got shape ", describe(experts.sizes));
  }
  if (const int64_t most = std::min<int64_t>(kMaxTopK, num_experts); top_k < 1 || top_k > most) {
    refuse("top_k must be 1 to ", most, " with ", num_experts, " experts, got ", top_k);
  }
}

void check_choice(const Argument& logits, int64_t top_k) {
  logits.expect_float();
  logits.expect_rank(2, "[tokens, experts]");
  check_top_k(logits, 1, top_k);
}

void check_result(const Argument& result, ScalarType type, std::initializer_list<int64_t> shape, const char* meaning,
                  const Argument& input) {
  result.expect_dtype({type});
  result.expect_device_of(input);
  result.expect_shape(shape, meaning);
  result.expect_contiguous();
}

Matrix as_matrix(const Argument& argument) { return {argument.data, argument.strides[0], argument.strides[1]}; }

void describe_sort(Routing& routing, const Argument& ids, const Argument& order, const Argument& expert_offsets) {
  if (ids.numel >= kMaxSlots) refuse("a sort must have fewer than 2**30 ids, got shape ", describe(ids.sizes));
  check_result(order, ScalarType::Int, {ids.numel}, "tokens * top_k", ids);
  check_result(expert_offsets, ScalarType::Int, {routing.num_experts + 1}, "experts + 1", ids);
  routing.order = static_cast<int32_t*>(order.data);
  routing.expert_offsets = static_cast<int32_t*>(expert_offsets.data);
}

// `input` has a row for each token.
Routing describe_routing(const Argument& input, int64_t num_experts, int64_t top_k, bool renormalize,
                         const Argument& weights, const Argument& ids, OptionalTensor order,
                         OptionalTensor expert_offsets) {
  check_result(weights, ScalarType::Float, {input.sizes[0], top_k}, "tokens, top_k", input);
  check_result(ids, ScalarType::Int, {input.sizes[0], top_k}, "tokens, top_k", input);
  Routing routing{.weights = static_cast<float*>(weights.data),
                  .ids = static_cast<int32_t*>(ids.data),
                  .num_tokens = input.sizes[0],
                  .num_experts = static_cast<int>(num_experts),
                  .top_k = static_cast<int>(top_k),
                  .renormalize = renormalize};
  if (order.has_value() != expert_offsets.has_value()) refuse("order and expert_offsets must be given together");
  if (order) describe_sort(routing, ids, {"order", *order}, {"expert_offsets", *expert_offsets});
  return routing;
}

using Choices = std::tuple<Tensor, Tensor>;
using RoutingTensors = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// For a shortcut: weights and ids for the rows of `input`. The op that fills them is left to refuse bad sizes.
Choices new_choices(const Argument& input, int64_t top_k) {
  const int64_t shape[] = {input.rank() > 0 ? input.sizes[0] : 0, std::clamp<int64_t>(top_k, 0, kMaxTopK)};
  return {new_tensor(shape, aoti_torch_dtype_float32(), input), new_tensor(shape, aoti_torch_dtype_int32(), input)};
}

// A whole routing, which `run` fills. Without `sort`, the last two tensors are empty.
template <typename Run>
RoutingTensors new_routing(const Argument& input, int64_t num_experts, int64_t top_k, bool sort, Run run) {
  const auto [weights, ids] = new_choices(input, top_k);
  const int64_t num_slots = sort ? ids.numel() : 0, num_offsets = sort ? num_experts + 1 : 0;
  const Tensor order = new_tensor({&num_slots, 1}, aoti_torch_dtype_int32(), input);
  const Tensor offsets = new_tensor({&num_offsets, 1}, aoti_torch_dtype_int32(), input);
  sort ? run(weights, ids, order, offsets) : run(weights, ids, std::nullopt, std::nullopt);
  return {weights, ids, order, offsets};
}

int64_t length(const Tensor& tensor, int dim) { return tensor.dim() > dim ? tensor.sizes()[dim] : 0; }

TopkParams topk_route(const Tensor& logits_tensor, int64_t top_k, bool renormalize, const Tensor& weights,
                      const Tensor& ids, OptionalTensor order, OptionalTensor expert_offsets) {
  const Argument logits("logits", logits_tensor);
  check_choice(logits, top_k);
  return {.routing = describe_routing(logits, logits.sizes[1], top_k, renormalize, {"weights", weights}, {"ids", ids},
                                      order, expert_offsets),
          .logits = as_matrix(logits),
          .dtype = logits.dtype()};
}

PYOPS_DEFINE_OP(topk_route,
                "Tensor logits, int top_k, bool renormalize, Tensor(a!) weights, Tensor(b!) ids, Tensor(c!)? order, "
                "Tensor(d!)? expert_offsets")

Choices plain_topk_route(const Tensor& logits, int64_t top_k, bool renormalize) {
  const auto [weights, ids] = new_choices({"logits", logits}, top_k);
  topk_route_op::run_on_cuda(logits, top_k, renormalize, weights, ids, std::nullopt, std::nullopt);
  return {weights, ids};
}

PYOPS_DEFINE_SHORTCUT(plain_topk_route, "(Tensor logits, int top_k, bool renormalize) -> (Tensor, Tensor)")

RoutingTensors sorted_topk_route(const Tensor& logits, int64_t top_k, bool renormalize) {
  return new_routing({"logits", logits}, length(logits, 1), top_k, true, [&](const auto&... routing) {
    topk_route_op::run_on_cuda(logits, top_k, renormalize, routing...);
  });
}

PYOPS_DEFINE_SHORTCUT(sorted_topk_route,
                      "(Tensor logits, int top_k, bool renormalize) -> (Tensor, Tensor, Tensor, Tensor)")

SortCall sort_routing(const Tensor& weights_tensor, const Tensor& ids_tensor, int64_t num_experts, const Tensor& order,
                      const Tensor& expert_offsets) {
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
  describe_sort(call.routing, ids, {"order", order}, {"expert_offsets", expert_offsets});
  call.routing.ids = call.copies.contiguous<int32_t>(ids);
  return call;
}

PYOPS_DEFINE_OP(sort_routing,
                "Tensor weights, Tensor ids, int num_experts, Tensor(a!) order, Tensor(b!) expert_offsets")

RouteParams route(const Tensor& x_tensor, const Tensor& weight_tensor, OptionalTensor bias_tensor, int64_t top_k,
                  bool renormalize, const Tensor& weights, const Tensor& ids, OptionalTensor order,
                  OptionalTensor expert_offsets) {
  const Argument x("x", x_tensor), weight("weight", weight_tensor);
  x.expect_float();
  x.expect_rank(2, "[tokens, hidden]");
  weight.expect_device_of(x);
  weight.expect_dtype({x.scalar_type});
  weight.expect_rank(2, "[experts, hidden]");
  const int64_t num_experts = weight.sizes[0];
  weight.expect_shape({num_experts, x.sizes[1]}, "experts, and the hidden size of x");
  check_top_k(weight, 0, top_k);
  RouteParams params{.x = as_matrix(x), .weight = as_matrix(weight), .hidden = x.sizes[1], .dtype = x.dtype()};
  if (const auto bias = optional_argument("bias", bias_tensor)) {
    bias->expect_device_of(x);
    bias->expect_dtype({x.scalar_type, ScalarType::Float});
    bias->expect_shape({num_experts}, "the experts of weight");
    params.bias = bias->data, params.bias_stride = bias->strides[0], params.bias_dtype = bias->dtype();
  }
  params.routing =
      describe_routing(x, num_experts, top_k, renormalize, {"weights", weights}, {"ids", ids}, order, expert_offsets);
  return params;
}

PYOPS_DEFINE_OP(route,
                "Tensor x, Tensor weight, Tensor? bias, int top_k, bool renormalize, Tensor(a!) weights, "
                "Tensor(b!) ids, Tensor(c!)? order, Tensor(d!)? expert_offsets")

Choices plain_route(const Tensor& x, const Tensor& weight, OptionalTensor bias, int64_t top_k, bool renormalize) {
  const auto [weights, ids] = new_choices({"x", x}, top_k);
  route_op::run_on_cuda(x, weight, bias, top_k, renormalize, weights, ids, std::nullopt, std::nullopt);
  return {weights, ids};
}

PYOPS_DEFINE_SHORTCUT(plain_route,
                      "(Tensor x, Tensor weight, Tensor? bias, int top_k, bool renormalize) -> (Tensor, Tensor)")

RoutingTensors sorted_route(const Tensor& x, const Tensor& weight, OptionalTensor bias, int64_t top_k,
                            bool renormalize) {
  return new_routing({"x", x}, length(weight, 0), top_k, true, [&](const auto&... routing) {
    route_op::run_on_cuda(x, weight, bias, top_k, renormalize, routing...);
  });
}

PYOPS_DEFINE_SHORTCUT(sorted_route,
                      "(Tensor x, Tensor weight, Tensor? bias, int top_k, bool renormalize) "
                      "-> (Tensor, Tensor, Tensor, Tensor)")

RouteParams add_norm_route(const Tensor& x, const Tensor& residual_tensor, const Tensor& norm_weight, double eps,
                           const Tensor& weight, OptionalTensor bias, int64_t top_k, bool renormalize,
                           const Tensor& out_tensor, const Tensor& weights, const Tensor& ids, OptionalTensor order,
                           OptionalTensor expert_offsets) {
  RouteParams params = route(x, weight, bias, top_k, renormalize, weights, ids, order, expert_offsets);
  const Argument residual("residual", residual_tensor), out("out", out_tensor);
  params.norm = describe_norm({"x", x}, residual, {"norm_weight", norm_weight}, eps, false, out);
  for (const Argument* written : {&residual, &out}) {
    written->expect_apart_from({"weight", weight});
    if (bias) written->expect_apart_from({"bias", *bias});
  }
  return params;
}

PYOPS_DEFINE_OP(add_norm_route,
                "Tensor x, Tensor(a!) residual, Tensor norm_weight, float eps, Tensor weight, Tensor? bias, "
                "int top_k, bool renormalize, Tensor(b!) out, Tensor(c!) weights, Tensor(d!) ids, "
                "Tensor(e!)? order, Tensor(f!)? expert_offsets")

RoutingTensors new_add_norm_route(const Tensor& x, const Tensor& residual, const Tensor& norm_weight, double eps,
                                  const Tensor& weight, OptionalTensor bias, int64_t top_k, bool renormalize,
                                  const Tensor& out, bool sort) {
  return new_routing({"x", x}, length(weight, 0), top_k, sort, [&](const auto&... routing) {
    add_norm_route_op::run_on_cuda(x, residual, norm_weight, eps, weight, bias, top_k, renormalize, out, routing...);
  });
}

PYOPS_DEFINE_SHORTCUT(new_add_norm_route,
                      "(Tensor x, Tensor(a!) residual, Tensor norm_weight, float eps, Tensor weight, Tensor? bias, "
                      "int top_k, bool renormalize, Tensor(b!) out, bool sort) -> (Tensor, Tensor, Tensor, Tensor)")

}  // namespace
}  // namespace pyops
