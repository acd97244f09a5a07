// Rotary embedding of Q and K, and the cache write of K and V:
//
//   (a, b) = a head's two halves   ->   (a cos - b sin, b cos + a sin), in fp32 and rounded once
//
// A thread owns eight columns of each half of one head.
// append_kv is the same kernel with no Q and no rotation.

#include "attention/kernels.cuh"
#include "attention/rope_append_kv.h"

namespace pyops {
namespace {

constexpr int kThreads = 128;

// Saturates at 448, where a plain conversion would give NaN.
PYOPS_DEVICE uint2 quantize(const float (&values)[8], float scale) {
  uint32_t pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pairs[i] = __nv_cvt_float2_to_fp8x2({values[i * 2] / scale, values[i * 2 + 1] / scale}, __NV_SATFINITE, __NV_E4M3);
  }
  return {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
}

template <typename T, int kHeadDim, bool kRotates>
__global__ void __launch_bounds__(kThreads)
    rope_append_kv_kernel(const __grid_constant__ RopeParams p, FastDivmod num_heads) {
  constexpr int kChunks = kHeadDim / 16;  // in half a head
  const int row = blockIdx.x * (kThreads / kChunks) + threadIdx.x / kChunks, chunk = threadIdx.x % kChunks;
  const int token = num_heads.quotient(row);
  const QkvHead head = p.head(num_heads.remainder(row));
  char* source = (head.is_q ? p.q : head.is_v ? p.v : p.k).at(0, token, head.index);
  pdl_wait(), pdl_trigger();
  if (token >= p.num_tokens) return;

  using Values = Vector<T, 8>;
  const int64_t position = kRotates ? p.positions[token] : 0, slot = p.slots[token];
  const Values a = load_vector(reinterpret_cast<const Values*>(source) + chunk);
  const Values b = load_vector(reinterpret_cast<const Values*>(source) + chunk + kChunks);
  if (!p.has_slot(slot)) return;

  Vector<float, 8> cos = {}, sin = {};
  if constexpr (kRotates) {
    if (!p.has_position(position)) return;
    const auto* angles = reinterpret_cast<const Vector<float, 8>*>(p.cos_sin + position * p.cos_sin_stride);
    cos = load_vector(angles + chunk), sin = load_vector(angles + chunk + kChunks);
  }
  float halves[2][8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float x = a.values[i], y = b.values[i];
    halves[0][i] = head.is_v || !kRotates ? x : fmaf(x, cos.values[i], -y * sin.values[i]);
    halves[1][i] = head.is_v || !kRotates ? y : fmaf(y, cos.values[i], x * sin.values[i]);
  }

  char* target = head.is_q ? source : p.in_cache(head, slot);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (head.is_q || !p.cache.is_fp8) {
      store_vector(reinterpret_cast<Values*>(target) + chunk + half * kChunks, round_to<T>(halves[half]));
    } else {
      reinterpret_cast<uint2*>(target)[chunk + half * kChunks] = quantize(halves[half], p.scale(head));
    }
  }
}

}  // namespace

Status launch_rope_append_kv(const RopeParams& params, Stream stream) {
  if (params.num_tokens == 0) return cudaSuccess;
  const FastDivmod num_heads(params.num_q_heads + 2 * params.cache.num_heads);
  return visit_head_type(params, [&]<typename T>(T, auto head_dim, auto) {
    const unsigned num_blocks = ceil_div(params.num_tokens * num_heads.value, kThreads * 16 / head_dim);
    const LaunchShape shape{num_blocks, kThreads};
    return params.rotates ? launch_kernel<rope_append_kv_kernel<T, head_dim, true>>(shape, stream, params, num_heads)
                          : launch_kernel<rope_append_kv_kernel<T, head_dim, false>>(shape, stream, params, num_heads);
  });
}

}  // namespace pyops
