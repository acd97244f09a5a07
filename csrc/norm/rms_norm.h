#pragma once

#include <cstdint>

#include "common/dtype.h"
#include "common/runtime.h"

namespace pyops {

constexpr int kMaxRowDims = 8;

// A [..., width] tensor. Strides are in elements; the leading dimensions are listed innermost first.
struct NormTensor {
  void* data;
  int64_t column_stride;
  int64_t row_strides[kMaxRowDims];
};

struct NormParams {
  int64_t num_rows;
  int64_t width;
  int num_row_dims;  // at least 1
  float eps;
  bool round_first;
  Dtype dtype;
  Dtype weight_dtype;  // dtype or fp32
  const void* weight;
  int64_t weight_stride;
  NormTensor x;
  NormTensor out;
  NormTensor residual;  // null data for the plain norm
  int64_t row_sizes[kMaxRowDims];
};

Status launch_rms_norm(const NormParams& params, Stream stream);

}  // namespace pyops
