#pragma once

#include "attention/rope_append_kv.h"
#include "norm/rms_norm.h"

namespace pyops {

constexpr int kGemvColumnMultiple = 16;
constexpr int kMaxGemvWidth = 16384;  // columns, of which a block holds a token's in shared memory

// Every tensor is contiguous, and x and the weights start on 16 bytes.
struct GemvParams {
  const void* x;        // [num_tokens, num_columns]
  const void* weight;   // [num_rows, num_columns], in the dtype or e4m3
  const float* scales;  // [num_rows] with e4m3, and NaN where a row has one; otherwise null
  const void* bias;     // [num_rows], or null
  void* out;            // [num_tokens, num_rows]
  int num_tokens;
  int num_rows;
  int num_columns;
  Dtype dtype;
  bool is_weight_a_copy;  // which the kernel just before this one makes
};

// The rows are the heads of Q, K and V. The input is the norm's result, and the output goes where RoPE puts it.
struct QkvParams {
  GemvParams gemv;  // with no x or out
  NormParams norm;  // with no out
  RopeParams rope;  // with no k or v
};

Status launch_gemv(const GemvParams& params, Stream stream);
Status launch_qkv_gemv(const QkvParams& params, Stream stream);

}  // namespace pyops
