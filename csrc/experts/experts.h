#pragma once

#include <cstdint>

#include "common/dtype.h"
#include "common/fast_divmod.h"
#include "common/runtime.h"

namespace pyops {

constexpr int kBlockValues = 32;  // that share a scale
constexpr int kBlockBytes = 16;

// One matrix of every expert, as the checkpoint stores it.
struct Projection {
  const uint8_t* blocks;  // [experts, num_rows, num_blocks, 16]
  const uint8_t* scales;  // [experts, num_rows, num_blocks]
  const void* bias;       // [experts, num_rows]
  Dtype bias_dtype;
  int num_rows;  // a multiple of 32
  int num_blocks;
};

// A slot is one choice of one token. Its position is its place in `order`. Every tensor is contiguous, and x and the
// matrices start on 16 bytes.
struct ExpertsParams {
  const void* x;                  // [num_tokens, hidden]
  const float* weights;           // [num_slots]
  const int32_t* ids;             // [num_slots]
  const int32_t* order;           // [num_slots]
  const int32_t* expert_offsets;  // [num_experts + 1]
  void* out;                      // [num_tokens, hidden]
  Projection gate_up;
  Projection down;
  int num_tokens;
  int num_slots;
  FastDivmod top_k;
  int num_experts;
  float alpha;
  float limit;
  Dtype dtype;
  bool batch_invariant;
};

Status launch_mxfp4_experts(const ExpertsParams& params, Stream stream);

}  // namespace pyops
