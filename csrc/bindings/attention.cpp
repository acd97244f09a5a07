#include "attention/attention.h"

#include <cmath>

#include "bindings/op.h"

namespace pyops {

inline Status launch(const AttentionParams& params, CudaCall& call) {
  return launch_attention(params, call, call.queue());
}

namespace {

using OptionalTensor = std::optional<Tensor>;

// A tensor of three dimensions is a single run of tokens.
HeadTensor head_tensor(const Argument& tensor) {
  const auto stride = [&](int from_end) { return tensor.strides.rbegin()[from_end] * tensor.element_bytes; };
  return {static_cast<char*>(tensor.data), tensor.rank() == 4 ? stride(3) : 0, stride(2), stride(1)};
}

IntVector int_vector(const std::optional<Argument>& vector, const Argument& q, int64_t size, const char* meaning) {
  if (!vector) return {};
  vector->expect_device_of(q);
  vector->expect_dtype({ScalarType::Int});
  vector->expect_shape({size}, meaning);
  return {static_cast<const int32_t*>(vector->data), vector->strides[0]};
}

int bounded(int64_t count, const char* what) {
  if (count > kMaxLength) refuse(what, " must be at most ", kMaxLength, ", got ", count);
  return static_cast<int>(count);
}

int clamp_length(int64_t length) { return static_cast<int>(std::min<int64_t>(length, kMaxLength)); }

// Checks and describes what dense and paged attention share. The ranks of q and k are already checked.
AttentionParams describe_heads(const Argument& q, const Argument& k, const Argument& v,
                               const std::optional<Argument>& sinks, std::optional<int64_t> window,
                               std::optional<double> scale, const Argument& out, const std::optional<Argument>& lse) {
  const int64_t head_dim = q.sizes.back(), num_q_heads = q.sizes.rbegin()[1], num_kv_heads = k.sizes[2];

  if (q.device_type == aoti_torch_device_type_cuda()) q.expect_dtype({ScalarType::BFloat16, ScalarType::Half});
  q.expect_float();
  if (head_dim != 64 && head_dim != 128) refuse("q must have a head dim of 64 or 128, got shape ", describe(q.sizes));
  k.expect_device_of(q);
  k.expect_dtype({q.scalar_type});
  k.expect_shape({k.sizes[0], k.sizes[1], num_kv_heads, head_dim}, "the head dim of q");
  if (num_kv_heads == 0 || num_q_heads == 0 || num_q_heads % num_kv_heads != 0) {
    refuse("q must have a whole number of heads per head of ", k.name, ", got ", num_q_heads, " and ", num_kv_heads);
  }
  v.expect_like(k);
  out.expect_like(q);
  for (const Argument* tensor : {&q, &k, &v, &out}) tensor->expect_vector_rows();
  out.expect_writable();
  out.expect_same_as_or_apart_from(q);
  out.expect_apart_from(k);
  out.expect_apart_from(v);
  if (window && *window < 1) refuse("window must be at least 1, or None, got ", *window);
  if (scale && !std::isfinite(static_cast<float>(*scale))) refuse("scale must be finite, got ", *scale);

  AttentionParams params{};
  if (sinks) {
    sinks->expect_device_of(q);
    sinks->expect_float();
    sinks->expect_shape({num_q_heads}, "one per query head");
    params.sinks = sinks->data;
    params.sinks_stride = sinks->strides[0];
    params.sinks_dtype = sinks->dtype();
  }
  if (lse) {
    lse->expect_device_of(q);
    lse->expect_dtype({ScalarType::Float});
    lse->expect_shape(q.sizes.first(q.rank() - 1), "q without its last dimension");
    lse->expect_contiguous();
    params.lse = static_cast<float*>(lse->data);
  }
  params.q = head_tensor(q);
  params.k = head_tensor(k);
  params.v = head_tensor(v);
  params.out = head_tensor(out);
  params.num_tokens = bounded(q.numel / head_dim, "the tokens of q times its heads") / num_q_heads;
  params.dtype = q.dtype();
  params.head_dim = static_cast<int>(head_dim);
  params.num_kv_heads = static_cast<int>(num_kv_heads);
  params.group_size = Divisor(clamp_length(num_q_heads / num_kv_heads));
  params.window = clamp_length(window.value_or(kMaxLength));
  params.scale = static_cast<float>(scale ? *scale : 1 / std::sqrt(head_dim));
  return params;
}

AttentionParams sink_attention(const Tensor& q_tensor, const Tensor& k_tensor, const Tensor& v,
                               const OptionalTensor& sinks, const OptionalTensor& kv_starts,
                               const OptionalTensor& kv_ends, std::optional<int64_t> window,
                               std::optional<double> scale, const Tensor& out, const OptionalTensor& lse) {
  const Argument q("q", q_tensor), k("k", k_tensor);
  q.expect_rank(4, "[batch, q_len, q_heads, dim]");
  k.expect_rank(4, "[batch, kv_len, kv_heads, dim]");
  const int64_t batch = q.sizes[0];
  k.expect_shape({batch, k.sizes[1], k.sizes[2], k.sizes[3]}, "the batch of q");

  AttentionParams params = describe_heads(q, k, {"v", v}, optional_argument("sinks", sinks), window, scale,
                                          {"out", out}, optional_argument("lse", lse));
  params.batch = bounded(batch, "the batch of q");
  params.q_len = params.max_q_len = clamp_length(q.sizes[1]);
  params.kv_capacity = bounded(k.sizes[1], "the length of k");
  params.kv_starts = int_vector(optional_argument("kv_starts", kv_starts), q, batch, "one per sequence");
  params.kv_ends = int_vector(optional_argument("kv_ends", kv_ends), q, batch, "one per sequence");
  return params;
}

AttentionParams paged_sink_attention(const Tensor& q_tensor, const Tensor& k_cache, const Tensor& v_cache,
                                     const Tensor& page_table, const Tensor& kv_lens, const OptionalTensor& sinks,
                                     const OptionalTensor& q_offsets, std::optional<int64_t> max_q_len,
                                     std::optional<int64_t> window, std::optional<double> scale, const Tensor& out,
                                     const OptionalTensor& lse) {
  const Argument q("q", q_tensor), k("k_cache", k_cache), table("page_table", page_table);
  q.expect_rank(3, "[tokens, q_heads, dim]");
  k.expect_rank(4, "[pages, page_size, kv_heads, dim]");
  const int64_t num_pages = k.sizes[0], page_size = k.sizes[1];
  if (page_size == 0) refuse("k_cache must have a page size of at least 1, got shape ", describe(k.sizes));
  table.expect_device_of(q);
  table.expect_dtype({ScalarType::Int});
  table.expect_rank(2, "[batch, max_pages]");
  const int64_t batch = table.sizes[0];
  if (max_q_len && *max_q_len < 0) refuse("max_q_len must not be negative, got ", *max_q_len);

  AttentionParams params = describe_heads(q, k, {"v_cache", v_cache}, optional_argument("sinks", sinks), window, scale,
                                          {"out", out}, optional_argument("lse", lse));
  params.batch = bounded(batch, "the batch of page_table");
  params.kv_ends = int_vector(Argument("kv_lens", kv_lens), q, batch, "one per row of page_table");
  params.q_offsets = int_vector(optional_argument("q_offsets", q_offsets), q, batch + 1, "the rows of page_table + 1");
  if (q_offsets) {
    params.max_q_len = std::min(clamp_length(max_q_len.value_or(kMaxLength)), params.num_tokens);
  } else {
    if (params.num_tokens != batch) {
      refuse("q must have one token per row of page_table when q_offsets is None: expected ", batch, ", got ",
             params.num_tokens);
    }
    params.q_len = params.max_q_len = 1;
    params.q.outer_stride = params.q.token_stride;
    params.out.outer_stride = params.out.token_stride;
  }
  params.page_table = {static_cast<const int32_t*>(table.data), table.strides[1]};
  params.page_table_row_stride = table.strides[0];
  params.num_pages = static_cast<int>(std::min<int64_t>(num_pages, INT32_MAX));
  params.page_size = Divisor(bounded(page_size, "the page size of k_cache"));
  params.kv_capacity = num_pages == 0 ? 0 : clamp_length(clamp_length(table.sizes[1]) * page_size);
  return params;
}

PYOPS_DEFINE_OP(sink_attention,
                "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? kv_starts, Tensor? kv_ends, int? window, "
                "float? scale, Tensor(a!) out, Tensor(b!)? lse")
PYOPS_DEFINE_OP(paged_sink_attention,
                "Tensor q, Tensor k_cache, Tensor v_cache, Tensor page_table, Tensor kv_lens, Tensor? sinks, "
                "Tensor? q_offsets, SymInt? max_q_len, int? window, float? scale, Tensor(a!) out, Tensor(b!)? lse")

}  // namespace
}  // namespace pyops
