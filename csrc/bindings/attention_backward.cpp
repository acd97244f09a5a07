// Each op takes the gradients of attention's two results, those results, and attention's arguments. It returns the
// gradients of q, k, v and, in fp32, of any sinks. The first is the result that the forward op's checks ask for.
#include "attention/backward/backward.h"
#include "bindings/attention.h"
#include "bindings/kv_cache.h"
#include "bindings/op.h"

namespace pyops {
namespace {

AttentionBackwardParams describe_backward(Call& call, const AttentionParams& forward, const Argument& grad_out,
                                          const Argument& grad_lse, const Argument& out, const Argument& lse,
                                          const Argument& q, const Argument& k, bool has_sinks) {
  grad_out.expect_like(q), out.expect_like(q);
  lse.expect(q, {ScalarType::Float}, q.sizes.slice(0, q.rank() - 1), "that of q, without dim");
  grad_lse.expect_like(lse);

  AttentionBackwardParams params{.forward = forward, .grad_out = forward.out, .grad_q = forward.out};
  params.forward.out.data = call.contiguous<char>(out, 16);
  params.forward.lse = call.contiguous<float>(lse);
  params.grad_out.data = call.contiguous<char>(grad_out, 16);
  params.grad_lse = call.contiguous<float>(grad_lse);
  params.grad_k = head_tensor(call.out(k));
  params.grad_v = head_tensor(call.out(k));
  if (has_sinks) params.grad_sinks = call.result<float>({lse.sizes.back()}, q);
  return params;
}

AttentionBackwardParams sink_attention_backward(Call& call, const Argument& grad_out, const Argument& grad_lse,
                                                const Argument& out, const Argument& lse, const Argument& q,
                                                const Argument& k, const Argument& v, const OptionalArgument& sinks,
                                                const OptionalArgument& kv_starts, const OptionalArgument& kv_ends,
                                                std::optional<int64_t> window, std::optional<double> scale,
                                                bool causal) {
  const AttentionParams forward =
      sink_attention(call, q, k, v, sinks, kv_starts, kv_ends, window, scale, causal, false, false);
  return describe_backward(call, forward, grad_out, grad_lse, out, lse, q, k, sinks.has_value());
}

AttentionBackwardParams packed_sink_attention_backward(Call& call, const Argument& grad_out, const Argument& grad_lse,
                                                       const Argument& out, const Argument& lse, const Argument& q,
                                                       const Argument& k, const Argument& v, const Argument& offsets,
                                                       const OptionalArgument& sinks, std::optional<int64_t> max_len,
                                                       std::optional<int64_t> window, std::optional<double> scale) {
  const AttentionParams forward = packed_sink_attention(call, q, k, v, offsets, sinks, max_len, window, scale, false);
  return describe_backward(call, forward, grad_out, grad_lse, out, lse, q, k, sinks.has_value());
}

PYOPS_DEFINE_OP(sink_attention_backward, launch_attention_backward, 4,
                "Tensor grad_out, Tensor grad_lse, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v, "
                "Tensor? sinks, Tensor? kv_starts, Tensor? kv_ends, int? window, float? scale, bool causal")
PYOPS_DEFINE_OP(packed_sink_attention_backward, launch_attention_backward, 4,
                "Tensor grad_out, Tensor grad_lse, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v, "
                "Tensor offsets, Tensor? sinks, SymInt? max_len, int? window, float? scale")

}  // namespace
}  // namespace pyops
