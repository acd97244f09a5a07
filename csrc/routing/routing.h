#pragma once

#include <cstdint>

#include "common/dtype.h"
#include "common/runtime.h"
#include "norm/rms_norm.h"

namespace pyops {

constexpr int kMaxRoutedExperts = 1024;
constexpr int kMaxExperts = 512;  // that the experts' kernels take
constexpr int kMaxTopK = 16;
constexpr int kMaxSlots = 1 << 30;  // a sort numbers them in 32 bits

// What a router writes, all of it contiguous.
struct Routing {
  float* weights;           // [num_tokens, top_k]
  int32_t* ids;             // likewise
  int32_t* order;           // [num_tokens * top_k], fewer than kMaxSlots
  int32_t* expert_offsets;  // [num_experts + 1]; null for no sort
  int64_t num_tokens;
  int num_experts;
  int top_k;
  bool renormalize;
};

// How logits become scores, and scores choices: see topk_scored.cu.
struct Scoring {
  bool is_sigmoid;
  const float* bias;  // [num_experts], dense; or null
  int num_groups;     // which divides num_experts
  int top_groups;
  float scale;  // of the weights

  // Keeping every group rules out no expert, and neither does choosing among groups of one.
  constexpr bool has_groups(const Routing& r) const { return top_groups < num_groups && num_groups < r.num_experts; }
};

struct Matrix {
  const void* data;
  int64_t row_stride;  // in elements
  int64_t column_stride;
};

struct TopkParams {
  Routing routing;
  Matrix logits;  // [num_tokens, num_experts], with dense rows unless is_plain()
  Dtype dtype;
};

struct RouteParams {
  Routing routing;
  Matrix x;          // [num_tokens, hidden]
  Matrix weight;     // [num_experts, hidden]
  const void* bias;  // [num_experts], or null
  int64_t bias_stride;
  int64_t hidden;
  Dtype dtype;
  Dtype bias_dtype;
  bool batch_invariant;
  NormParams norm;  // of x, with a residual; or of no rows, to route x itself
  float* logits;    // [num_tokens, num_experts]. If given, with no norm, a router stores them and does not select.
};

// A router's call. The kernels of plain routing get only the first part.
template <typename Params>
struct Scored {
  Params params;
  Scoring scoring;
};

// Sorts the ids, if the routing has a place for that.
Status launch_sort_routing(const Routing& routing, Stream stream);
Status launch_topk_route(const Scored<TopkParams>& call, Stream stream);
Status launch_topk_scored(const TopkParams& params, const Scoring& scoring, Stream stream);
Status launch_route(const Scored<RouteParams>& call, Stream stream);

}  // namespace pyops
