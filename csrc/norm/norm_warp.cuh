// RMSNorm as the prologue of a projection, with the bits of rms_norm. Rows are 16-bit, and is_aligned().
#pragma once

#include "common/fast_divmod.h"
#include "gemm/steps.cuh"
#include "norm/arithmetic.cuh"

namespace pyops {

PYOPS_DEVICE uint4* vectors_of(const NormTensor& tensor, int64_t row) {
  return static_cast<uint4*>(tensor.data) + row * (tensor.row_strides[0] >> 3);
}

struct NormShape {
  FastDivmod num_warps;  // that rms_norm gives a row
  float inverse_width;

  explicit NormShape(const NormParams& p)
      : num_warps(std::max(norm_warps(2 * p.width), 1)), inverse_width(1.f / static_cast<float>(p.width)) {}
};

// One of our warps, standing in for warp `warp` of those that rms_norm gives a row.
template <typename T>
class NormWarp {
 public:
  using Values = Vector<T, 8>;
  using Part = Values[kVectorsPerThread];
  using Weights = uint4[kVectorsPerThread][2];  // as stored: the second half only for fp32

  PYOPS_DEVICE NormWarp(const NormParams& p, const NormShape& shape, int warp) : p_(p), shape_(shape), warp_(warp) {}

  PYOPS_DEVICE void load(Part& part, const uint4* row) const {
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i)
      reinterpret_cast<uint4&>(part[i]) = exists(i) ? row[vector(i)] : uint4{};
  }

  PYOPS_DEVICE void store(uint4* row, const Part& part) const {
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      if (exists(i)) st_global(row + vector(i), reinterpret_cast<const uint4&>(part[i]));
    }
  }

  PYOPS_DEVICE void load_shared(Part& part, uint32_t rows, int row) const {
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i)
      reinterpret_cast<uint4&>(part[i]) = exists(i) ? ld_shared_v4(address(rows, row, i)) : uint4{};
  }

  PYOPS_DEVICE void st_shared(uint32_t rows, int row, const Part& part) const {
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      if (exists(i)) st_shared_v4(address(rows, row, i), reinterpret_cast<const uint4&>(part[i]));
    }
  }

  // Gives the lane's sum of squares.
  PYOPS_DEVICE float add(Part& sums, const Part& values, const Part& addends) const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i)
      squares = add_squares(squares, sums[i] = pyops::add(values[i], addends[i]));
    return squares;
  }

  PYOPS_DEVICE void load_weights(Weights& weights) const {
    const int wide = p_.weight_dtype == Dtype::kFp32;
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      const uint4* source = static_cast<const uint4*>(p_.weight) + (vector(i) << wide);
      weights[i][0] = exists(i) ? source[0] : uint4{};
      weights[i][1] = exists(i) && wide ? source[1] : uint4{};
    }
  }

  // `sums` are the squares of all the row's warps.
  PYOPS_DEVICE void scale(Part& part, const Weights& weights, const float4* sums) const {
    const float factor = inverse_rms(sums, shape_.num_warps.value, shape_.inverse_width, p_.eps);
    p_.weight_dtype == Dtype::kFp32 ? scale_by<float>(part, weights, factor) : scale_by<T>(part, weights, factor);
  }

  // Which of the row's vectors is this lane's vector i.
  PYOPS_DEVICE int vector(int i) const { return (i * shape_.num_warps.value + warp_) * 32 + threadIdx.x % 32; }
  PYOPS_DEVICE bool exists(int i) const { return 8 * vector(i) < static_cast<int>(p_.width); }

 private:
  PYOPS_DEVICE uint32_t address(uint32_t rows, int row, int i) const {
    return rows + row * row_pitch(p_.width) + swizzled(row, 16 * vector(i));
  }

  template <typename Weight>
  static PYOPS_DEVICE void scale_by(Part& part, const Weights& weights, float factor) {
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i)
      part[i] = normalize(part[i], factor, reinterpret_cast<const Vector<Weight, 8>&>(weights[i]), false);
  }

  const NormParams& p_;
  const NormShape& shape_;
  int warp_;
};

}  // namespace pyops
