// RMSNorm's arithmetic, for every kernel that does one.
//
// Thread t of a row owns its 16-byte vectors t, t + threads, and so on, and the number of threads depends on the width
// alone. All the kernels sum in that one order, so a row's bits never depend on its batch, its strides or its
// alignment.
#pragma once

#include "common/numeric.cuh"
#include "norm/config.h"
#include "norm/rms_norm.h"

namespace pyops {

template <typename T>
constexpr int kVectorSize = 16 / sizeof(T);

inline bool is_vectorized(const void* data, int64_t column_stride) {
  return column_stride == 1 && reinterpret_cast<uintptr_t>(data) % 16 == 0;
}

// Whether every row, and the weight, is dense and starts on 16 bytes.
inline bool is_aligned(const NormParams& p) {
  const int vector_size = 16 / size_in_bytes(p.dtype);
  for (const NormTensor* tensor : {&p.x, &p.out, &p.residual}) {
    if (!is_vectorized(tensor->data, tensor->column_stride)) return false;
    for (int dim = 0; dim < p.num_row_dims; ++dim) {
      if (tensor->row_strides[dim] % vector_size != 0) return false;
    }
  }
  return is_vectorized(p.weight, p.weight_stride);
}

template <typename T>
PYOPS_DEVICE T add(T a, T b) {
  return static_cast<T>(static_cast<float>(a) + static_cast<float>(b));
}

template <typename T, int kSize>
PYOPS_DEVICE Vector<T, kSize> add(const Vector<T, kSize>& a, const Vector<T, kSize>& b) {
  // fp32 has over twice the digits of either 16-bit type, so rounding through it gives the bits of rounding once.
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  using Word = std::conditional_t<sizeof(T) == 2, Pair, float>;
  Vector<T, kSize> sums;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    reinterpret_cast<Word*>(&sums)[i] = reinterpret_cast<const Word*>(&a)[i] + reinterpret_cast<const Word*>(&b)[i];
  return sums;
}

template <typename T, int kSize>
PYOPS_DEVICE float add_squares(float squares, const Vector<T, kSize>& vector) {
#pragma unroll
  for (const float value : vector.values) squares = fmaf(value, value, squares);
  return squares;
}

// What a row's warps leave for each other.
using WarpSums = float4[kMaxNormThreads / 32 / 4];

// rsqrt(mean + eps), from the sums of the warps' squares. Zeros fill out their last four.
PYOPS_DEVICE float inverse_rms(const float4* warp_sums, int num_warps, float inverse_width, float eps) {
  float total = 0;
#pragma unroll 1
  for (int i = 0; i * 4 < num_warps; ++i) {
    const float4 four = warp_sums[i];
    total += (four.x + four.y) + (four.z + four.w);
  }
  return rsqrtf(fmaf(total, inverse_width, eps));
}

// Warp `warp` of a row's `num_warps` calls this with its lanes' squares.
PYOPS_DEVICE void store_warp_sum(float4* warp_sums, int warp, int num_warps, float squares) {
  const int lane = threadIdx.x % 32;
  squares = warp_reduce_sum<32>(squares);
  if (lane == 0 || (warp == num_warps - 1 && lane < 4 - warp % 4)) {
    reinterpret_cast<float*>(warp_sums)[warp + lane] = lane == 0 ? squares : 0.f;
  }
}

template <typename T>
PYOPS_DEVICE float normalize(float value, float factor, float weight, bool round_first) {
  value *= factor;
  return (round_first ? static_cast<float>(static_cast<T>(value)) : value) * weight;
}

template <typename T, typename Weight, int kSize>
PYOPS_DEVICE Vector<T, kSize> normalize(const Vector<T, kSize>& vector, float factor,
                                        const Vector<Weight, kSize>& weights, bool round_first) {
  float results[kSize];
#pragma unroll
  for (int i = 0; i < kSize; ++i) results[i] = normalize<T>(vector.values[i], factor, weights.values[i], round_first);
  return round_to<T>(results);
}

}  // namespace pyops
