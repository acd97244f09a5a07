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

RopeParams append_kv(Call&, const Argument& k, const Argument& v, const Argument& k_cache, const Argument& v_cache,
                     const Argument& slots, const OptionalArgument& k_scales, std::optional<double> k_scale,
                     const OptionalArgument& v_scales, std::optional<double> v_scale) {
  k.expect_rank(3, "[tokens, kv_heads, dim]");
  RopeParams params = describe_append(k, 0, k_cache, v_cache, slots, {k_scales, k_scale}, {v_scales, v_scale});
  describe_new_keys(params, k, k, v);
  return params;
}

RopeParams rope_append_kv(Call&, const Argument& q, const Argument& k, const Argument& v, const Argument& positions,
                          const Argument& cos_sin, const Argument& k_cache, const Argument& v_cache,
                          const Argument& slots, const OptionalArgument& k_scales, std::optional<double> k_scale,
                          const OptionalArgument& v_scales, std::optional<double> v_scale) {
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
