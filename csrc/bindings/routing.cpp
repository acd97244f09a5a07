#include <cmath>

#include "bindings/norm.h"
#include "bindings/op.h"
#include "routing/config.h"

namespace pyops {
namespace {

Matrix as_matrix(const Argument& argument) { return {argument.data, argument.strides[0], argument.strides[1]}; }

void add_sort(Call& call, Routing& routing, const Argument& input) {
  const int64_t num_slots = routing.num_tokens * routing.top_k;
  if (num_slots >= kMaxSlots) {
    refuse("a sort must have fewer than 2**30 ids, got shape [", routing.num_tokens, ", ", routing.top_k, "]");
  }
  routing.order = call.result<int32_t>({num_slots}, input);
  routing.expert_offsets = call.result<int32_t>({routing.num_experts + 1}, input);
}

// `input` has a row for each token, and `experts` one of them at each index of dimension `dim`.
Routing add_routing(Call& call, const Argument& input, const Argument& experts, int dim, int64_t top_k,
                    bool renormalize, bool sort) {
  const int64_t num_experts = experts.sizes[dim], shape[] = {input.sizes[0], top_k};
  if (num_experts < 1 || num_experts > kMaxRoutedExperts) {
    refuse(experts.name, " must have 1 to ", kMaxRoutedExperts, " experts, got shape ", describe(experts.sizes));
  }
  if (const int64_t most = std::min<int64_t>(kMaxTopK, num_experts); top_k < 1 || top_k > most) {
    refuse("top_k must be 1 to ", most, " with ", num_experts, " experts, got ", top_k);
  }
  Routing routing{.weights = call.result<float>(shape, input),
                  .ids = call.result<int32_t>(shape, input),
                  .num_tokens = input.sizes[0],
                  .num_experts = static_cast<int>(num_experts),
                  .top_k = static_cast<int>(top_k),
                  .renormalize = renormalize};
  if (sort) add_sort(call, routing, input);
  return routing;
}

Scoring describe_scoring(Call& call, const Routing& r, const Argument& input, bool sigmoid = false,
                         const OptionalArgument& bias = {}, int64_t num_groups = 1, int64_t top_groups = 1,
                         double scale = 1) {
  if (!std::isfinite(static_cast<float>(scale))) refuse("scale must be finite, got ", scale);
  if (num_groups < 1 || r.num_experts % num_groups != 0)
    refuse("num_groups must be a positive divisor of the ", r.num_experts, " experts, got ", num_groups);
  if (top_groups < 1 || top_groups > num_groups)
    refuse("top_groups must be 1 to num_groups, ", num_groups, ", got ", top_groups);
  const int64_t group_size = r.num_experts / num_groups;
  if (r.top_k > top_groups * group_size) {
    refuse("top_k must be at most ", top_groups * group_size, " with top_groups=", top_groups,
           " of num_groups=", num_groups, " over ", r.num_experts, " experts, got ", r.top_k);
  }
  Scoring scoring{sigmoid, nullptr, static_cast<int>(num_groups), static_cast<int>(top_groups),
                  static_cast<float>(scale)};
  if (bias) {
    bias->expect(input, {ScalarType::Float}, {r.num_experts}, "one for each expert");
    if (num_groups > 1 && group_size < 2) {
      refuse("num_groups must leave two experts in a group when there is a selection_bias, got ", num_groups, " for ",
             r.num_experts, " experts");
    }
    scoring.bias = call.contiguous<const float>(*bias);
  }
  return scoring;
}

// In each router, `scoring` is the optional arguments of describe_scoring(): all of them, or none.
template <typename... Options>
Scored<TopkParams> describe_topk_route(Call& call, const Argument& logits, int64_t top_k, bool renormalize, bool sort,
                                       const Options&... scoring) {
  logits.expect_dtype(kFloats);
  logits.expect_rank(2, "[tokens, experts]");
  const Routing routing = add_routing(call, logits, logits, 1, top_k, renormalize, sort);
  Scored<TopkParams> topk{{.routing = routing, .logits = as_matrix(logits), .dtype = logits.dtype()},
                          describe_scoring(call, routing, logits, scoring...)};
  if (logits.strides[1] != 1 && !is_plain(routing, topk.scoring))
    topk.params.logits = {call.contiguous<void>(logits), routing.num_experts, 1};
  return topk;
}

Routing sort_routing(Call& call, const Argument& weights, const Argument& ids, int64_t num_experts) {
  ids.expect_dtype({ScalarType::Int});
  ids.expect_rank(2, "[tokens, top_k]");
  if (ids.sizes[1] < 1 || ids.sizes[1] > kMaxTopK) {
    refuse("ids must have 1 to ", kMaxTopK, " ids for each token, got shape ", describe(ids.sizes));
  }
  weights.expect(ids, {ScalarType::Float}, ids.sizes, "that of ids");
  if (num_experts < 1 || num_experts > kMaxRoutedExperts) {
    refuse("num_experts must be 1 to ", kMaxRoutedExperts, ", got ", num_experts);
  }
  Routing routing{.num_tokens = ids.sizes[0],
                  .num_experts = static_cast<int>(num_experts),
                  .top_k = static_cast<int>(ids.sizes[1])};
  add_sort(call, routing, ids);
  routing.ids = call.contiguous<int32_t>(ids);
  return routing;
}

template <typename... Options>
Scored<RouteParams> describe_route(Call& call, const Argument& x, const Argument& weight, const OptionalArgument& bias,
                                   bool batch_invariant, int64_t top_k, bool renormalize, bool sort,
                                   const Options&... scoring) {
  x.expect_dtype(kFloats);
  x.expect_rank(2, "[tokens, hidden]");
  weight.expect_matrix(x, x.scalar_type, "[experts, hidden]");
  const int64_t num_experts = weight.sizes[0];
  weight.expect_shape({num_experts, x.sizes[1]}, "experts, and the hidden size of x");
  RouteParams params{.x = as_matrix(x),
                     .weight = as_matrix(weight),
                     .hidden = x.sizes[1],
                     .dtype = x.dtype(),
                     .batch_invariant = batch_invariant};
  if (bias) {
    bias->expect(x, {x.scalar_type, ScalarType::Float}, {num_experts}, "the experts of weight");
    params.bias = bias->data, params.bias_stride = bias->strides[0], params.bias_dtype = bias->dtype();
  }
  params.routing = add_routing(call, x, weight, 0, top_k, renormalize, sort);
  return {params, describe_scoring(call, params.routing, x, scoring...)};
}

template <typename... Options>
Scored<RouteParams> describe_add_norm_route(Call& call, const Argument& x, const Argument& residual,
                                            const Argument& norm_weight, double eps, const Argument& weight,
                                            const OptionalArgument& bias, bool batch_invariant, int64_t top_k,
                                            bool renormalize, bool sort, const Options&... scoring) {
  const Argument out = call.out_laid_out_as(x);
  Scored<RouteParams> route =
      describe_route(call, x, weight, bias, batch_invariant, top_k, renormalize, sort, scoring...);
  route.params.norm = describe_norm(x, residual, norm_weight, eps, false, out);
  for (const Argument* written : {&residual, &out}) {
    written->expect_apart_from(weight);
    if (bias) written->expect_apart_from(*bias);
    if constexpr (sizeof...(scoring) > 0) {
      if (const auto& selection_bias = std::get<const OptionalArgument&>(std::tie(scoring...)))
        written->expect_apart_from(*selection_bias);
    }
  }
  return route;
}

// Each router is two ops, since the scoring's arguments would add a tenth to the host's time for a call that has none.
#define PYOPS_DEFINE_ROUTER(DEFINE, name, launch, num_results, inputs)                              \
  constexpr auto name = describe_##name<>;                                                          \
  constexpr auto scored_##name = describe_##name<bool, OptionalArgument, int64_t, int64_t, double>; \
  DEFINE(name, launch, num_results, inputs ", int top_k, bool renormalize, bool sort")              \
  DEFINE(scored_##name, launch, num_results,                                                        \
         inputs                                                                                     \
         ", int top_k, bool renormalize, bool sort, bool sigmoid, "                                 \
         "Tensor? selection_bias, int num_groups, int top_groups, float scale")

PYOPS_DEFINE_OP(sort_routing, launch_sort_routing, 2, "Tensor weights, Tensor ids, int num_experts")
PYOPS_DEFINE_ROUTER(PYOPS_DEFINE_OP, topk_route, launch_topk_route, 4, "Tensor logits")
PYOPS_DEFINE_ROUTER(PYOPS_DEFINE_OP, route, launch_route, 4,
                    "Tensor x, Tensor weight, Tensor? bias, bool batch_invariant")
PYOPS_DEFINE_ROUTER(PYOPS_DEFINE_OP_WITH_OUT, add_norm_route, launch_route, 5,
                    "Tensor x, Tensor(a!) residual, Tensor norm_weight, float eps, Tensor weight, Tensor? bias, "
                    "bool batch_invariant")

}  // namespace
}  // namespace pyops
