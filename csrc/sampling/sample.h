#pragma once

#include <cstdint>

#include "common/dtype.h"
#include "common/runtime.h"

namespace pyops {

constexpr int64_t kMaxSampleSize = 1 << 30;  // rows and tokens stay below this

// One number for all rows, or a tensor with one for each.
struct RowValues {
  double number;
  const void* data;  // null for a number
  int64_t stride_bytes;
  bool is_wide;  // 64 bits, or else 32
  bool is_integer;
};

enum SampleOption { kUniform, kTemperature, kTopK, kTopP, kMinP, kNumSampleOptions };

struct SampleParams {
  const void* logits;
  int64_t row_stride;  // in elements; a row is dense
  int64_t num_rows;
  int vocab;
  Dtype dtype;
  RowValues options[kNumSampleOptions];
  int64_t* tokens;
};

Status launch_sample(const SampleParams& params, Stream stream);

}  // namespace pyops
