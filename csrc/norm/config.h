// Which kernel normalises a call's rows, and with how many warps.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/config.h"

namespace pyops {

constexpr int kMaxNormThreads = 1024;
constexpr int kVectorsPerThread = 3;  // of 16 bytes

struct NormConfig {
  int num_warps;      // of a row; the width alone decides it, which fixes the order of the sum
  bool in_registers;  // or an element at a time, reading the row twice
};

constexpr int norm_warps(int64_t row_bytes) {
  return std::min<int64_t>(ceil_div<int64_t>(row_bytes, 16 * 32 * kVectorsPerThread), kMaxNormThreads / 32);
}

// `is_aligned` says that every row, and the weight, is dense and starts on 16 bytes.
constexpr NormConfig choose_norm(int64_t num_rows, int64_t row_bytes, bool is_aligned) {
  const bool fits = row_bytes % 16 == 0 && row_bytes <= 16 * kMaxNormThreads * kVectorsPerThread;
  return {norm_warps(row_bytes), is_aligned && fits && num_rows <= INT32_MAX};  // A grid has no more blocks.
}

}  // namespace pyops
