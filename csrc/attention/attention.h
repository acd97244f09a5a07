#pragma once

#include <cstdint>

#include "common/divisor.h"
#include "common/dtype.h"
#include "common/runtime.h"

namespace pyops {

// Bounds lengths, windows and tokens * heads, so that sums of two of them fit an int.
constexpr int kMaxLength = (1 << 30) - 1;

// A [outer, tokens, heads, head_dim] tensor, where outer is a sequence or a page. Strides are in bytes.
struct HeadTensor {
  char* data;
  int64_t outer_stride;
  int64_t token_stride;
  int64_t head_stride;
};

// An optional int32 vector.
struct IntVector {
  const int32_t* data;
  int64_t stride;

  constexpr explicit operator bool() const { return data != nullptr; }
  constexpr int operator[](int index) const { return data[index * stride]; }
};

// Describes dense and paged attention alike.
struct AttentionParams {
  // Queries are either `q_len` to a sequence, or packed into one run of `num_tokens` that q_offsets divides.
  HeadTensor q;
  HeadTensor out;
  float* lse;  // optional; [num_tokens, num_q_heads], contiguous
  IntVector q_offsets;
  int q_len;  // 0 with q_offsets
  int max_q_len;
  int num_tokens;
  int batch;

  // Without a page table, sequence b has page b, of `kv_capacity` slots.
  HeadTensor k;
  HeadTensor v;
  IntVector page_table;  // the first sequence's row
  int64_t page_table_row_stride;
  IntVector kv_starts;  // 0 if absent
  IntVector kv_ends;    // kv_capacity if absent
  int kv_capacity;
  int num_pages;
  Divisor page_size;

  const void* sinks;  // optional
  int64_t sinks_stride;
  Dtype sinks_dtype;

  Dtype dtype;
  int head_dim;
  int num_kv_heads;
  Divisor group_size;  // query heads per KV head
  int window;          // kMaxLength for none
  float scale;
};

Status launch_attention(const AttentionParams& params, ScratchAllocator& scratch, Queue queue);

}  // namespace pyops
