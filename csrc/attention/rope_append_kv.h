#pragma once

#include "attention/kv_cache.h"
#include "common/dtype.h"
#include "common/runtime.h"

namespace pyops {

// An int32 or int64 vector.
struct IndexVector {
  const void* data;
  int64_t stride;
  bool is_int64;

  constexpr int64_t operator[](int index) const {
    return is_int64 ? static_cast<const int64_t*>(data)[index * stride]
                    : static_cast<const int32_t*>(data)[index * stride];
  }
};

// One of a token's heads, which are numbered through Q, then K, then V.
struct QkvHead {
  bool is_q;
  bool is_v;
  int index;  // among its kind
};

struct RopeParams {
  HeadTensor q;  // each a single run of num_tokens
  HeadTensor k;
  HeadTensor v;
  IndexVector positions;
  IndexVector slots;
  const float* cos_sin;    // [num_positions, head_dim]
  int64_t cos_sin_stride;  // in elements
  int64_t num_positions;
  KvCache cache;
  int num_tokens;
  int num_q_heads;
  Dtype dtype;
  bool rotates;  // if not, there is no q, positions or cos_sin

  constexpr QkvHead head(int number) const {
    const bool is_q = number < num_q_heads, is_v = number >= num_q_heads + cache.num_heads;
    return {is_q, is_v, is_q ? number : number - num_q_heads - (is_v ? cache.num_heads : 0)};
  }

  constexpr bool has_position(int64_t position) const { return position >= 0 && position < num_positions; }
  constexpr bool has_slot(int64_t slot) const {
    return slot >= 0 && slot < int64_t{cache.num_pages} * cache.page_size.value;
  }

  // These two are for a head of K or V.
  constexpr float scale(QkvHead head) const { return (head.is_v ? cache.v_scale : cache.k_scale)[head.index]; }
  constexpr char* in_cache(QkvHead head, int64_t slot) const {
    return (head.is_v ? cache.v : cache.k).at(slot / cache.page_size.value, slot % cache.page_size.value, head.index);
  }
};

Status launch_rope_append_kv(const RopeParams& params, Stream stream);

}  // namespace pyops
