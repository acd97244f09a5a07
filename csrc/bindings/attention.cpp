#include "bindings/attention.h"

#include <algorithm>
#include <cmath>

#include "bindings/kv_cache.h"
#include "bindings/op.h"

namespace pyops {
namespace {

IntVector last_dimension(const Argument& ints) {
  const int64_t stride = ints.sizes.back() > 1 ? ints.strides.back() : 0;
  if (stride > kMaxLength) refuse(ints.name, " must have a last stride of at most ", kMaxLength, ", got ", stride);
  return {static_cast<const char*>(ints.data), static_cast<uint32_t>(stride * ints.element_bytes)};
}

IntVector int_vector(const OptionalArgument& vector, const Argument& q, int64_t size, const char* meaning) {
  if (!vector) return {};
  vector->expect(q, {ScalarType::Int}, {size}, meaning);
  return last_dimension(*vector);
}

int clamp_length(int64_t length) { return static_cast<int>(std::min<int64_t>(length, kMaxLength)); }

// Checks and describes what every layout of the keys shares.
AttentionParams describe_attention(Call& call, const Argument& q, const Argument& k, const Argument& v,
                                   const KvCache& cache, int64_t batch, const OptionalArgument& sinks,
                                   std::optional<int64_t> window, std::optional<double> scale, bool causal,
                                   bool batch_invariant, bool return_lse) {
  const int64_t num_q_heads = q.sizes.rbegin()[1];
  if (num_q_heads == 0 || num_q_heads % cache.num_heads != 0) {
    refuse("q must have a whole number of heads per KV head, got ", num_q_heads, " on ", cache.num_heads);
  }
  const Argument out = call.out(q);
  out.expect_like(q);
  out.expect_vector_rows();
  out.expect_writable();
  out.expect_same_as_or_apart_from(q);
  out.expect_apart_from(k), out.expect_apart_from(v);
  if (window && *window < 1) refuse("window must be at least 1, or None, got ", *window);
  if (window && !causal) refuse("window must be None with causal=False, got ", *window);
  if (scale && !std::isfinite(static_cast<float>(*scale))) refuse("scale must be finite, got ", *scale);

  AttentionParams params{};
  if (sinks) {
    sinks->expect(q, kFloats, {num_q_heads}, "one per query head");
    out.expect_apart_from(*sinks);
    params.sinks = sinks->data;
    params.sinks_stride = sinks->strides[0];
    params.sinks_dtype = sinks->dtype();
  }
  if (return_lse) params.lse = call.result<float>(q.sizes.slice(0, q.rank() - 1), q);
  params.q = head_tensor(q);
  params.out = head_tensor(out);
  params.num_tokens = bounded(q.numel / cache.head_dim, "the tokens of q times its heads") / num_q_heads;
  params.batch = bounded(batch * cache.num_heads, "the batch times the KV heads") / cache.num_heads;
  params.cache = cache;
  params.dtype = q.dtype();
  params.group_size = FastDivmod(clamp_length(num_q_heads / cache.num_heads));
  params.window = clamp_length(window.value_or(kMaxLength));
  params.scale = static_cast<float>(scale ? *scale : 1 / std::sqrt(cache.head_dim));
  params.causal = causal;
  params.batch_invariant = batch_invariant;
  return params;
}

// Divides a run of tokens among the sequences: by q_offsets, or one each.
void describe_packed_queries(AttentionParams& params, const Argument& q, const OptionalArgument& q_offsets,
                             std::optional<int64_t> max_q_len) {
  if (max_q_len && *max_q_len < 0) refuse("max_q_len must not be negative, got ", *max_q_len);
  if (q_offsets) {
    params.q_offsets = int_vector(q_offsets, q, params.batch + 1, "the batch + 1");
    params.max_q_len = std::max<int64_t>(1, std::min<int64_t>(max_q_len.value_or(kMaxLength), params.num_tokens));
    return;
  }
  if (params.num_tokens != params.batch) {
    refuse("q must have one token per row of page_table when q_offsets is None: expected ", params.batch, ", got ",
           params.num_tokens);
  }
  params.q_len = params.max_q_len = 1;
  params.q.outer_stride = params.q.token_stride;
  params.out.outer_stride = params.out.token_stride;
}

// Returns the bound on a sequence's queries.
int64_t describe_tree(AttentionParams& params, const Argument& q, const Argument& tree,
                      std::optional<int64_t> max_q_len) {
  if (!params.causal) refuse("tree_mask must be None with causal=False");
  tree.expect_matrix(q, ScalarType::Bool, "[tokens, max_q_len]");
  const int64_t width = tree.sizes[1];
  tree.expect_shape({params.num_tokens, width}, "a row per token of q");
  if (width < 1 || width > kMaxTreeNodes) refuse("tree_mask must have 1 to ", kMaxTreeNodes, " columns, got ", width);
  if (max_q_len > width) refuse("max_q_len must be at most the ", width, " columns of tree_mask, got ", *max_q_len);
  params.tree = {static_cast<const char*>(tree.data), tree.strides[0], tree.strides[1]};
  return max_q_len.value_or(width);
}

}  // namespace

AttentionParams sink_attention(Call& call, const Argument& q, const Argument& k, const Argument& v,
                               const OptionalArgument& sinks, const OptionalArgument& kv_starts,
                               const OptionalArgument& kv_ends, std::optional<int64_t> window,
                               std::optional<double> scale, bool causal, bool batch_invariant, bool return_lse) {
  q.expect_rank(4, "[batch, q_len, q_heads, dim]");
  k.expect_rank(4, "[batch, kv_len, kv_heads, dim]");
  const int64_t batch = q.sizes[0];
  k.expect_shape({batch, k.sizes[1], k.sizes[2], k.sizes[3]}, "the batch of q");

  const KvCache cache = describe_keys(q, k, v, false);
  AttentionParams params =
      describe_attention(call, q, k, v, cache, batch, sinks, window, scale, causal, batch_invariant, return_lse);
  params.q_len = params.max_q_len = clamp_length(q.sizes[1]);
  params.kv_capacity = bounded(k.sizes[1], "the length of k");
  params.kv_starts = int_vector(kv_starts, q, batch, "one per sequence");
  params.kv_ends = int_vector(kv_ends, q, batch, "one per sequence");
  return params;
}

// Keys packed like the queries: every sequence has the same one page, and its own range in it.
AttentionParams varlen_sink_attention(Call& call, const Argument& q, const Argument& k, const Argument& v,
                                      const Argument& kv_starts, const Argument& kv_ends, const OptionalArgument& sinks,
                                      const Argument& q_offsets, std::optional<int64_t> max_q_len,
                                      std::optional<int64_t> window, std::optional<double> scale,
                                      const OptionalArgument& k_scales, const OptionalArgument& v_scales, bool causal,
                                      bool batch_invariant, bool return_lse) {
  q.expect_rank(3, "[tokens, q_heads, dim]");
  k.expect_rank(3, "[keys, kv_heads, dim]");
  kv_ends.expect_rank(1, "[batch]");
  const int64_t batch = kv_ends.sizes[0];

  KvCache cache = describe_keys(q, k, v, true);
  describe_scales(cache, q, {k_scales}, {v_scales});
  AttentionParams params =
      describe_attention(call, q, k, v, cache, batch, sinks, window, scale, causal, batch_invariant, return_lse);
  describe_packed_queries(params, q, q_offsets, max_q_len);
  params.kv_capacity = bounded(k.sizes[0], "the length of k");
  params.kv_starts = int_vector(kv_starts, q, batch, "one per sequence");
  params.kv_ends = int_vector(kv_ends, q, batch, "one per sequence");
  return params;
}

// Self-attention, in which one vector of offsets divides the queries and the keys alike.
AttentionParams packed_sink_attention(Call& call, const Argument& q, const Argument& k, const Argument& v,
                                      const Argument& offsets, const OptionalArgument& sinks,
                                      std::optional<int64_t> max_len, std::optional<int64_t> window,
                                      std::optional<double> scale, bool return_lse) {
  q.expect_rank(3, "[tokens, q_heads, dim]");
  k.expect_rank(3, "[tokens, kv_heads, dim]");
  k.expect_shape({q.sizes[0], k.sizes[1], k.sizes[2]}, "the tokens of q");
  offsets.expect_rank(1, "[documents + 1]");
  const int64_t batch = std::max<int64_t>(offsets.sizes[0] - 1, 0);
  const IntVector starts = int_vector(offsets, q, batch + 1, "the documents + 1");
  if (max_len && *max_len < 0) refuse("max_len must not be negative, got ", *max_len);

  const KvCache cache = describe_keys(q, k, v, false);
  AttentionParams params =
      describe_attention(call, q, k, v, cache, batch, sinks, window, scale, true, false, return_lse);
  describe_packed_queries(params, q, offsets, max_len);
  params.kv_capacity = params.num_tokens;
  params.kv_starts = starts;
  params.kv_ends = {starts.at(1), starts.stride_bytes};
  return params;
}

AttentionParams paged_sink_attention(Call& call, const Argument& q, const Argument& k_cache, const Argument& v_cache,
                                     const Argument& page_table, const Argument& kv_lens, const OptionalArgument& sinks,
                                     const OptionalArgument& q_offsets, std::optional<int64_t> max_q_len,
                                     std::optional<int64_t> window, std::optional<double> scale,
                                     const OptionalArgument& k_scales, std::optional<double> k_scale,
                                     const OptionalArgument& v_scales, std::optional<double> v_scale,
                                     const OptionalArgument& tree_mask, bool causal, bool batch_invariant,
                                     bool return_lse) {
  q.expect_rank(3, "[tokens, q_heads, dim]");
  const KvCache cache = describe_cache(q, k_cache, v_cache, {k_scales, k_scale}, {v_scales, v_scale});
  page_table.expect_matrix(q, ScalarType::Int, "[batch, max_pages]");
  const int64_t batch = page_table.sizes[0];

  AttentionParams params = describe_attention(call, q, k_cache, v_cache, cache, batch, sinks, window, scale, causal,
                                              batch_invariant, return_lse);
  params.kv_ends = int_vector(kv_lens, q, batch, "one per row of page_table");
  if (tree_mask) max_q_len = describe_tree(params, q, *tree_mask, max_q_len);
  describe_packed_queries(params, q, q_offsets, max_q_len);
  params.page_table = last_dimension(page_table);
  params.page_table_row_bytes = page_table.strides[0] * page_table.element_bytes;
  params.kv_capacity =
      cache.num_pages == 0 ? 0 : clamp_length(int64_t{clamp_length(page_table.sizes[1])} * cache.page_size.value);
  return params;
}

PYOPS_DEFINE_OP_WITH_OUT(
    sink_attention, launch_attention, 2,
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? kv_starts, Tensor? kv_ends, int? window, "
    "float? scale, bool causal, bool batch_invariant, bool return_lse")
PYOPS_DEFINE_OP_WITH_OUT(
    varlen_sink_attention, launch_attention, 2,
    "Tensor q, Tensor k, Tensor v, Tensor kv_starts, Tensor kv_ends, Tensor? sinks, Tensor q_offsets, "
    "SymInt? max_q_len, int? window, float? scale, Tensor? k_scales, Tensor? v_scales, bool causal, bool "
    "batch_invariant, bool return_lse")
PYOPS_DEFINE_OP(packed_sink_attention, launch_attention, 2,
                "Tensor q, Tensor k, Tensor v, Tensor offsets, Tensor? sinks, SymInt? max_len, int? window, "
                "float? scale, bool return_lse")
PYOPS_DEFINE_OP_WITH_OUT(paged_sink_attention, launch_attention, 2,
                         "Tensor q, Tensor k_cache, Tensor v_cache, Tensor page_table, Tensor kv_lens, Tensor? sinks, "
                         "Tensor? q_offsets, SymInt? max_q_len, int? window, float? scale, Tensor? k_scales, "
                         "float? k_scale, Tensor? v_scales, float? v_scale, Tensor? tree_mask, bool causal, bool "
                         "batch_invariant, bool return_lse")

}  // namespace pyops
