#pragma once

#include <cstdint>

#include "common/dtype.h"
#include "common/runtime.h"

namespace pyops {

constexpr int kMaxExperts = 512;
constexpr int kMaxTopK = 16;

struct TopkParams {
  const void* logits;    // [num_tokens, num_experts]
  int64_t token_stride;  // in elements
  int64_t expert_stride;
  float* weights;  // [num_tokens, top_k], contiguous
  int32_t* ids;    // likewise
  int64_t num_tokens;
  int num_experts;
  int top_k;
  bool renormalize;
  Dtype dtype;
};

Status launch_topk_route(const TopkParams& params, Queue queue);

}  // namespace pyops
