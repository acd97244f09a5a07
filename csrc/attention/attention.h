#pragma once

#include "attention/kv_cache.h"
#include "common/dtype.h"
#include "common/runtime.h"

namespace pyops {

// An optional int32 vector.
struct IntVector {
  const char* data;
  uint32_t stride_bytes;

  constexpr explicit operator bool() const { return data != nullptr; }
  constexpr const char* at(uint32_t index) const { return data + uint64_t{index} * stride_bytes; }
};

constexpr int kMaxTreeNodes = 64;

// An optional bool [num_tokens, max_q_len]: which of its sequence's new tokens each query sees.
struct TreeMask {
  const char* data;
  int64_t token_stride;
  int64_t node_stride;

  constexpr explicit operator bool() const { return data != nullptr; }
};

// Describes dense, packed and paged attention alike.
struct AttentionParams {
  // Queries are either `q_len` to a sequence, or packed into one run of `num_tokens` that q_offsets divides.
  HeadTensor q;
  HeadTensor out;
  float* lse;  // optional; [num_tokens, q_heads], contiguous
  IntVector q_offsets;
  int q_len;  // 0 with q_offsets
  int max_q_len;
  int num_tokens;
  int batch;

  // Without a page table, sequence b has page b, of `kv_capacity` slots.
  KvCache cache;
  IntVector page_table;  // the first sequence's row
  int64_t page_table_row_bytes;
  IntVector kv_starts;  // 0 if absent
  IntVector kv_ends;    // kv_capacity if absent
  int kv_capacity;

  const void* sinks;  // optional
  int64_t sinks_stride;
  Dtype sinks_dtype;

  Dtype dtype;
  FastDivmod group_size;  // query heads per KV head
  int window;             // kMaxLength for none
  float scale;
  int causal;  // 1 or 0
  bool batch_invariant;
  TreeMask tree;
};

Status launch_attention(const AttentionParams& params, Stream stream);

}  // namespace pyops
