#include "bindings/kv_cache.h"

#include <cmath>

namespace pyops {
namespace {

HeadScale describe_scale(const char* name, ScaleArgument scale, const Argument& q, const KvCache& cache) {
  if (!scale.tensor && !scale.number) return {.value = 1};
  if (!cache.is_fp8) refuse(name, " is for a float8_e4m3fn cache: with any other it must be None");
  if (scale.number) {
    const auto value = static_cast<float>(*scale.number);
    if (!std::isfinite(value) || value <= 0) refuse(name, " must be positive and finite, got ", *scale.number);
    return {.value = value};
  }
  const Argument tensor = scale.tensor->named(name);
  tensor.expect_device_of(q);
  tensor.expect_dtype({ScalarType::Float});
  if (tensor.numel != 1) tensor.expect_shape({cache.num_heads}, "one per KV head, unless it has one element");
  return {.data = static_cast<const float*>(tensor.data), .stride = tensor.numel == 1 ? 0 : tensor.strides[0]};
}

IndexVector index_vector(const Argument& vector, const Argument& q) {
  vector.expect(q, {ScalarType::Int, ScalarType::Long}, {q.sizes[0]}, "one per token");
  return {vector.data, vector.strides[0], vector.scalar_type == ScalarType::Long};
}

}  // namespace

HeadTensor head_tensor(const Argument& tensor) {
  const auto stride = [&](int from_end) { return tensor.strides.rbegin()[from_end] * tensor.element_bytes; };
  return {static_cast<char*>(tensor.data), tensor.rank() == 4 ? stride(3) : 0, stride(2), stride(1)};
}

int bounded(int64_t count, const char* what) {
  if (count > kMaxLength) refuse(what, " must be at most ", kMaxLength, ", got ", count);
  return static_cast<int>(count);
}

KvCache describe_keys(const Argument& q, const Argument& k, const Argument& v, bool may_be_fp8) {
  const int64_t head_dim = q.sizes.back(), num_heads = k.sizes.rbegin()[1];
  q.expect_tensor_core_dtype();
  if (head_dim != 64 && head_dim != 128)
    refuse(q.name, " must have a head dim of 64 or 128, got shape ", describe(q.sizes));
  k.expect_device_of(q);
  k.expect_dtype({q.scalar_type, may_be_fp8 ? ScalarType::Float8_e4m3fn : q.scalar_type});
  if (k.sizes.back() != head_dim)
    refuse(k.name, " must have the head dim of ", q.name, ", ", head_dim, ", got shape ", describe(k.sizes));
  if (num_heads == 0) refuse(k.name, " must have at least one head, got shape ", describe(k.sizes));
  v.expect_like(k);
  for (const Argument* tensor : {&q, &k, &v}) tensor->expect_vector_rows();
  return {.k = head_tensor(k),
          .v = head_tensor(v),
          .k_scale = {.value = 1},
          .v_scale = {.value = 1},
          .num_pages = INT32_MAX,
          .num_heads = bounded(num_heads, "the number of KV heads"),
          .head_dim = static_cast<int>(head_dim),
          .is_fp8 = k.scalar_type == ScalarType::Float8_e4m3fn};
}

void describe_scales(KvCache& cache, const Argument& q, ScaleArgument k_scale, ScaleArgument v_scale) {
  cache.k_scale = describe_scale("k_scale", k_scale, q, cache);
  cache.v_scale = describe_scale("v_scale", v_scale, q, cache);
}

KvCache describe_cache(const Argument& q, const Argument& k, const Argument& v, ScaleArgument k_scale,
                       ScaleArgument v_scale) {
  k.expect_rank(4, "[pages, page_size, kv_heads, dim]");
  if (k.sizes[1] == 0) refuse("k_cache must have a page size of at least 1, got shape ", describe(k.sizes));
  KvCache cache = describe_keys(q, k, v, true);
  cache.num_pages = static_cast<int>(std::min<int64_t>(k.sizes[0], INT32_MAX));
  cache.page_size = FastDivmod(bounded(k.sizes[1], "the page size of k_cache"));
  describe_scales(cache, q, k_scale, v_scale);
  return cache;
}

RopeParams describe_append(const Argument& q, int64_t num_q_heads, const Argument& k_cache, const Argument& v_cache,
                           const Argument& slots, ScaleArgument k_scale, ScaleArgument v_scale) {
  const KvCache cache = describe_cache(q, k_cache, v_cache, k_scale, v_scale);
  bounded(q.sizes[0] * (num_q_heads + 2 * cache.num_heads), "the tokens times the heads");
  k_cache.expect_writable(), v_cache.expect_writable();
  v_cache.expect_apart_from(k_cache);
  return {.slots = index_vector(slots, q),
          .cache = cache,
          .num_tokens = static_cast<int>(q.sizes[0]),
          .num_q_heads = static_cast<int>(num_q_heads),
          .dtype = q.dtype()};
}

void describe_rotation(RopeParams& params, const Argument& q, const Argument& positions, const Argument& cos_sin) {
  cos_sin.expect_matrix(q, ScalarType::Float, "[positions, dim]");
  cos_sin.expect_shape({cos_sin.sizes[0], params.cache.head_dim}, "the head dim of q");
  cos_sin.expect_vector_rows();

  params.rotates = true;
  params.q = head_tensor(q);
  params.positions = index_vector(positions, q);
  params.cos_sin = static_cast<const float*>(cos_sin.data);
  params.cos_sin_stride = cos_sin.strides[0];
  params.num_positions = cos_sin.sizes[0];
}

}  // namespace pyops
