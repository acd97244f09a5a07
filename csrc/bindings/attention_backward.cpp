// Each op takes the gradients of attention's two results, those results, and attention's arguments. It returns the
// gradients of q, k, v and, in fp32, of any sinks. The first is the result that the forward op's checks ask for.
#include "bindings/attention.h"
#include "bindings/op.h"

namespace pyops {

struct AttentionBackwardCall {};

inline Status launch(const AttentionBackwardCall&, CudaCall&) {
  throw std::runtime_error("pyops has no GPU kernel for the backward pass of attention: train on the CPU");
}

namespace {

AttentionBackwardCall describe_backward(Results& results, const Tensor& grad_out, const Tensor& grad_lse,
                                        const Tensor& out, const Tensor& lse_tensor, const Argument& q,
                                        const Argument& k, bool has_sinks) {
  Argument("grad_out", grad_out).expect_like(q);
  Argument("out", out).expect_like(q);
  const Argument lse("lse", lse_tensor);
  lse.expect_device_of(q);
  lse.expect_dtype({ScalarType::Float});
  lse.expect_shape(q.sizes.first(q.rank() - 1), "that of q, without dim");
  Argument("grad_lse", grad_lse).expect_like(lse);
  results.out(k), results.out(k);
  if (has_sinks) results.add<float>(lse.sizes.last(1), q);
  return {};
}

AttentionBackwardCall sink_attention_backward(Results& results, const Tensor& grad_out, const Tensor& grad_lse,
                                              const Tensor& out, const Tensor& lse, const Tensor& q, const Tensor& k,
                                              const Tensor& v, const OptionalTensor& sinks,
                                              const OptionalTensor& kv_starts, const OptionalTensor& kv_ends,
                                              std::optional<int64_t> window, std::optional<double> scale, bool causal) {
  sink_attention(results, q, k, v, sinks, kv_starts, kv_ends, window, scale, causal, false, false);
  return describe_backward(results, grad_out, grad_lse, out, lse, {"q", q}, {"k", k}, sinks.has_value());
}

AttentionBackwardCall packed_sink_attention_backward(Results& results, const Tensor& grad_out, const Tensor& grad_lse,
                                                     const Tensor& out, const Tensor& lse, const Tensor& q,
                                                     const Tensor& k, const Tensor& v, const Tensor& offsets,
                                                     const OptionalTensor& sinks, std::optional<int64_t> max_len,
                                                     std::optional<int64_t> window, std::optional<double> scale) {
  packed_sink_attention(results, q, k, v, offsets, sinks, max_len, window, scale, false);
  return describe_backward(results, grad_out, grad_lse, out, lse, {"q", q}, {"k", k}, sinks.has_value());
}

PYOPS_DEFINE_OP(sink_attention_backward, 4,
                "Tensor grad_out, Tensor grad_lse, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v, "
                "Tensor? sinks, Tensor? kv_starts, Tensor? kv_ends, int? window, float? scale, bool causal")
PYOPS_DEFINE_OP(packed_sink_attention_backward, 4,
                "Tensor grad_out, Tensor grad_lse, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v, "
                "Tensor offsets, Tensor? sinks, SymInt? max_len, int? window, float? scale")

}  // namespace
}  // namespace pyops
