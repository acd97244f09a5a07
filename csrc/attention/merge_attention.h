#pragma once

#include <cstdint>

#include "common/dtype.h"
#include "common/runtime.h"

namespace pyops {

constexpr int kMaxMergeDim = 4096;

// Every tensor is contiguous: outputs are [num_rows, dim] and start on 16 bytes, and lses are [num_rows].
struct MergeParams {
  const void* side_outs[2];
  const float* side_lses[2];
  void* out;  // may be either side's
  float* lse;
  int num_rows;
  int dim;  // a multiple of 8
  Dtype dtype;
};

Status launch_merge_attention(const MergeParams& params, Stream stream);

}  // namespace pyops
