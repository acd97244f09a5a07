// Conversions, vectors and warp reductions.
#pragma once

#include <cuda_fp8.h>

#include "common/config.h"
#include "common/dtype.h"
#include "ptx/sm80.cuh"

namespace pyops {

constexpr float kLog2e = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

// kCount elements that move as 16-byte words.
template <typename T, int kCount>
struct alignas(16) Vector {
  T values[kCount];
};

// Plain assignment would move a Vector an element at a time.
template <typename V>
PYOPS_DEVICE V load_vector(const V* source) {
  V vector;
#pragma unroll
  for (size_t i = 0; i < sizeof(V) / 16; ++i)
    reinterpret_cast<uint4*>(&vector)[i] = reinterpret_cast<const uint4*>(source)[i];
  return vector;
}

template <typename V>
PYOPS_DEVICE void store_vector(V* target, const V& vector) {
  static_assert(sizeof(V) == 16);
  *reinterpret_cast<uint4*>(target) = reinterpret_cast<const uint4&>(vector);
}

// Rounds two floats into one register, `low` at the lower address.
template <typename T>
PYOPS_DEVICE uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <typename T>
PYOPS_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  const Pair product = __hmul2(reinterpret_cast<const Pair&>(a), reinterpret_cast<const Pair&>(b));
  return reinterpret_cast<const uint32_t&>(product);
}

// Two e4m3 values as a pair of T, exactly.
template <typename T>
PYOPS_DEVICE uint32_t widen_fp8(uint16_t pair) {
#if __CUDA_ARCH__ >= 890
  const __half2 halves = __nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3);
#else
  // Moved into fp16's fields, the bits mean 2^-8 of the value. NaN's all ones carry into the exponent's top bit.
  const uint32_t high_bytes = __byte_perm(pair, 0, 0x1404), magnitudes = high_bytes >> 1 & 0x3f803f80;
  const uint32_t bits = (high_bytes & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
  const __half2 halves = __hmul2(reinterpret_cast<const __half2&>(bits), __float2half2_rn(256));
#endif
  if constexpr (std::is_same_v<T, __half>) {
    return reinterpret_cast<const uint32_t&>(halves);
  } else {
    return pack<T>(__low2float(halves), __high2float(halves));
  }
}

// Rounds to a vector of T, two values an instruction.
template <typename T, int kCount>
PYOPS_DEVICE Vector<T, kCount> round_to(const float (&values)[kCount]) {
  Vector<T, kCount> rounded;
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    if constexpr (sizeof(T) == 2) {
      reinterpret_cast<uint32_t*>(&rounded)[i / 2] = pack<T>(values[i], values[i + 1]);
    } else {
      rounded.values[i] = values[i], rounded.values[i + 1] = values[i + 1];
    }
  }
  return rounded;
}

// A load in two steps, since a warp stalls not at a load but at the first use of its result.
PYOPS_DEVICE uint32_t load_bits(const void* data, Dtype dtype, int64_t index) {
  return dtype == Dtype::kFp32 ? static_cast<const uint32_t*>(data)[index] : static_cast<const uint16_t*>(data)[index];
}

PYOPS_DEVICE float bits_to_float(uint32_t bits, Dtype dtype) {
  if (dtype == Dtype::kFp16) return __half2float(__ushort_as_half(bits));
  return __uint_as_float(dtype == Dtype::kBf16 ? bits << 16 : bits);
}

// Butterfly reductions over kLanes lanes that lie kSpacing apart. Each of them gets the same bits.
template <int kLanes, int kSpacing = 1, typename T>
PYOPS_DEVICE T warp_reduce_sum(T value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step * kSpacing);
  return value;
}

template <int kLanes, int kSpacing = 1, typename T>
PYOPS_DEVICE T warp_reduce_max(T value) {
  if constexpr (kLanes == 32 && std::is_same_v<T, uint32_t>) {
    return __reduce_max_sync(kAllLanes, value);
  } else if constexpr (kLanes == 32 && std::is_same_v<T, unsigned long long>) {
    const uint32_t high = value >> 32, largest = __reduce_max_sync(kAllLanes, high);
    return T{largest} << 32 | __reduce_max_sync(kAllLanes, high == largest ? static_cast<uint32_t>(value) : 0u);
  } else {
#pragma unroll
    for (int step = 1; step < kLanes; step *= 2) value = max(value, __shfl_xor_sync(kAllLanes, value, step * kSpacing));
    return value;
  }
}

// The sum over this lane and those below it.
template <typename T>
PYOPS_DEVICE T warp_inclusive_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % 32 >= distance) value += below;
  }
  return value;
}

// Calls `visit(T{})` with the type that `dtype` names.
template <typename Visitor>
auto visit_16_bit_type(Dtype dtype, Visitor visit) {
  return dtype == Dtype::kFp16 ? visit(__half{}) : visit(__nv_bfloat16{});
}

template <typename Visitor>
auto visit_bool(bool value, Visitor visit) {
  return value ? visit(std::true_type{}) : visit(std::false_type{});
}

template <typename Visitor>
auto visit_type(Dtype dtype, Visitor visit) {
  return dtype == Dtype::kFp32 ? visit(float{}) : visit_16_bit_type(dtype, visit);
}

}  // namespace pyops
