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
};

Status launch_rope_append_kv(const RopeParams& params, Stream stream);

}  // namespace pyops
