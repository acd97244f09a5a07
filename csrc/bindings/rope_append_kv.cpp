#include "attention/rope_append_kv.h"

#include "bindings/kv_cache.h"
#include "bindings/op.h"

namespace pyops {

inline Status launch(const RopeParams& params, CudaCall& call) { return launch_rope_append_kv(params, call.stream()); }

namespace {

IndexVector index_vector(const Argument& vector, const Argument& q) {
  vector.expect_device_of(q);
  vector.expect_dtype({ScalarType::Int, ScalarType::Long});
  vector.expect_shape({q.sizes[0]}, "one per token");
  return {vector.data, vector.strides[0], vector.scalar_type == ScalarType::Long};
}

// What both ops write. `first` is q, or k where there is none.
RopeParams describe_append(const Argument& first, int64_t num_q_heads, const Argument& k, const Argument& v,
                           const Tensor& k_cache, const Tensor& v_cache, const Tensor& slots, ScaleArgument k_scale,
                           ScaleArgument v_scale) {
  const int64_t num_tokens = first.sizes[0];
  const KvCache cache = describe_cache(first, k_cache, v_cache, k_scale, v_scale);
  k.expect_shape({num_tokens, cache.num_heads, cache.head_dim}, "the tokens, and the heads of k_cache");
  describe_keys(first, k, v, false);
  bounded(num_tokens * (num_q_heads + 2 * cache.num_heads), "the tokens times the heads");

  const Argument k_slots("k_cache", k_cache), v_slots("v_cache", v_cache);
  k_slots.expect_writable(), v_slots.expect_writable();
  v_slots.expect_apart_from(k_slots);
  return {.k = head_tensor(k),
          .v = head_tensor(v),
          .slots = index_vector({"slots", slots}, first),
          .cache = cache,
          .num_tokens = static_cast<int>(num_tokens),
          .num_q_heads = static_cast<int>(num_q_heads),
          .dtype = first.dtype()};
}

RopeParams append_kv(Results&, const Tensor& k_tensor, const Tensor& v, const Tensor& k_cache, const Tensor& v_cache,
                     const Tensor& slots, const OptionalTensor& k_scales, std::optional<double> k_scale,
                     const OptionalTensor& v_scales, std::optional<double> v_scale) {
  const Argument k("k", k_tensor);
  k.expect_rank(3, "[tokens, kv_heads, dim]");
  return describe_append(k, 0, k, {"v", v}, k_cache, v_cache, slots, {k_scales, k_scale}, {v_scales, v_scale});
}

RopeParams rope_append_kv(Results&, const Tensor& q_tensor, const Tensor& k_tensor, const Tensor& v_tensor,
                          const Tensor& positions, const Tensor& cos_sin_tensor, const Tensor& k_cache,
                          const Tensor& v_cache, const Tensor& slots, const OptionalTensor& k_scales,
                          std::optional<double> k_scale, const OptionalTensor& v_scales,
                          std::optional<double> v_scale) {
  const Argument q("q", q_tensor), k("k", k_tensor), v("v", v_tensor), cos_sin("cos_sin", cos_sin_tensor);
  q.expect_rank(3, "[tokens, q_heads, dim]");
  RopeParams params =
      describe_append(q, q.sizes[1], k, v, k_cache, v_cache, slots, {k_scales, k_scale}, {v_scales, v_scale});
  q.expect_writable();
  k.expect_apart_from(q);
  v.expect_apart_from(q);

  cos_sin.expect_device_of(q);
  cos_sin.expect_dtype({ScalarType::Float});
  cos_sin.expect_rank(2, "[positions, dim]");
  cos_sin.expect_shape({cos_sin.sizes[0], params.cache.head_dim}, "the head dim of q");
  cos_sin.expect_vector_rows();

  params.rotates = true;
  params.q = head_tensor(q);
  params.positions = index_vector({"positions", positions}, q);
  params.cos_sin = static_cast<const float*>(cos_sin.data);
  params.cos_sin_stride = cos_sin.strides[0];
  params.num_positions = cos_sin.sizes[0];
  return params;
}

PYOPS_DEFINE_OP(append_kv, 0,
                "Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, Tensor? k_scales, "
                "float? k_scale, Tensor? v_scales, float? v_scale")
PYOPS_DEFINE_OP(rope_append_kv, 0,
                "Tensor(a!) q, Tensor k, Tensor v, Tensor positions, Tensor cos_sin, Tensor(b!) k_cache, "
                "Tensor(c!) v_cache, Tensor slots, Tensor? k_scales, float? k_scale, Tensor? v_scales, float? v_scale")

}  // namespace
}  // namespace pyops
