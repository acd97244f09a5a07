#include "bindings/kv_cache.h"
#include "bindings/op.h"

namespace pyops {
namespace {

// `first` is q, or k where there is none.
void describe_new_keys(RopeParams& params, const Argument& first, const Argument& k, const Argument& v) {
  k.expect_shape({first.sizes[0], params.cache.num_heads, params.cache.head_dim},
                 "the tokens, and the heads of k_cache");
  describe_keys(first, k, v, false);
  params.k = head_tensor(k), params.v = head_tensor(v);
}

RopeParams append_kv(Call&, const Tensor& k_tensor, const Tensor& v, const Tensor& k_cache, const Tensor& v_cache,
                     const Tensor& slots, const OptionalTensor& k_scales, std::optional<double> k_scale,
                     const OptionalTensor& v_scales, std::optional<double> v_scale) {
  const Argument k("k", k_tensor);
  k.expect_rank(3, "[tokens, kv_heads, dim]");
  RopeParams params = describe_append(k, 0, k_cache, v_cache, slots, {k_scales, k_scale}, {v_scales, v_scale});
  describe_new_keys(params, k, k, {"v", v});
  return params;
}

RopeParams rope_append_kv(Call&, const Tensor& q_tensor, const Tensor& k_tensor, const Tensor& v_tensor,
                          const Tensor& positions, const Tensor& cos_sin, const Tensor& k_cache, const Tensor& v_cache,
                          const Tensor& slots, const OptionalTensor& k_scales, std::optional<double> k_scale,
                          const OptionalTensor& v_scales, std::optional<double> v_scale) {
  const Argument q("q", q_tensor), k("k", k_tensor), v("v", v_tensor);
  q.expect_rank(3, "[tokens, q_heads, dim]");
  RopeParams params = describe_append(q, q.sizes[1], k_cache, v_cache, slots, {k_scales, k_scale}, {v_scales, v_scale});
  describe_new_keys(params, q, k, v);
  q.expect_writable();
  k.expect_apart_from(q);
  v.expect_apart_from(q);
  describe_rotation(params, q, positions, cos_sin);
  return params;
}

PYOPS_DEFINE_OP(append_kv, launch_rope_append_kv, 0,
                "Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, Tensor? k_scales, "
                "float? k_scale, Tensor? v_scales, float? v_scale")
PYOPS_DEFINE_OP(rope_append_kv, launch_rope_append_kv, 0,
                "Tensor(a!) q, Tensor k, Tensor v, Tensor positions, Tensor cos_sin, Tensor(b!) k_cache, "
                "Tensor(c!) v_cache, Tensor slots, Tensor? k_scales, float? k_scale, Tensor? v_scales, float? v_scale")

}  // namespace
}  // namespace pyops
