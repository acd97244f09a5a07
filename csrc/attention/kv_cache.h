// How the kernels see tensors of heads, and the keys and values among them.
#pragma once

#include <cstdint>

#include "common/fast_divmod.h"

namespace pyops {

// Bounds lengths, windows and tokens * heads, so that sums of two of them fit an int.
constexpr int kMaxLength = (1 << 30) - 1;

// A [outer, tokens, heads, head_dim] tensor, where outer is a sequence or a page. Strides are in bytes.
struct HeadTensor {
  char* data;
  int64_t outer_stride;
  int64_t token_stride;
  int64_t head_stride;

  constexpr char* at(uint32_t outer, uint32_t token, uint32_t head) const {
    return data + head * head_stride + outer * outer_stride + token * token_stride;
  }
};

// What a KV head's stored values are multiplied by: a device vector if there is one, else a number.
struct HeadScale {
  const float* data;
  int64_t stride;
  float value;

  constexpr float operator[](int kv_head) const { return data ? data[kv_head * stride] : value; }
};

struct KvCache {
  HeadTensor k;
  HeadTensor v;
  HeadScale k_scale;
  HeadScale v_scale;
  FastDivmod page_size;
  int num_pages;
  int num_heads;
  int head_dim;
  bool is_fp8;  // e4m3; otherwise the queries' type
};

}  // namespace pyops
