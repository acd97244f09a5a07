// Dispatches the backward pass of attention, and holds the small kernel that follows the sweeps.

#include <cfloat>

#include "attention/backward/sweeps.cuh"

namespace pyops {
namespace {

constexpr int kThreads = 1024;

// A block sums dsink = -sum(exp(sink - lse) * delta) for one head. Together they clear the gradients of the packed
// tokens that belong to no document.
__global__ void __launch_bounds__(kThreads) finish_kernel(const __grid_constant__ AttentionBackwardParams b) {
  __shared__ float sums[kThreads / 32];
  const AttentionParams& p = b.forward;
  pdl_wait(), pdl_trigger();
  const Padding padding(p);
  const int first = clamp(padding.first_used, 0, p.num_tokens), end = clamp(padding.end_of_used, first, p.num_tokens);

  const auto clear = [&](const HeadTensor& gradient, int64_t num_heads) {
    const int64_t chunks = num_heads * p.cache.head_dim / 8;  // of a token
    for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < (p.num_tokens - (end - first)) * chunks;
         i += gridDim.x * kThreads)
      reinterpret_cast<uint4*>(gradient.data)[i < first * chunks ? i : i + (end - first) * chunks] = {};
  };
  clear(b.grad_q, gridDim.x), clear(b.grad_k, p.cache.num_heads), clear(b.grad_v, p.cache.num_heads);
  if (!p.sinks) return;

  // Rounded as the lse was, which it may equal. Were both infinite, they would give exp(inf - inf).
  const float sink = bits_to_float(load_bits(p.sinks, p.sinks_dtype, blockIdx.x * p.sinks_stride), p.sinks_dtype);
  const float exponent = min_nan(sink * kLog2e, FLT_MAX);
  float sum = 0;
#pragma unroll 8
  for (int token = first + threadIdx.x; token < end; token += kThreads) {
    const auto [lse, delta] = b.stats[blockIdx.x * p.num_tokens + token];
    sum -= ex2_approx(exponent - min_nan(max_nan(lse, -FLT_MAX), FLT_MAX)) * delta;
  }
  sum = warp_reduce_sum<32>(sum);
  if (lane_id() == 0) sums[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = warp_reduce_sum<32>(sums[lane_id()]);
  if (threadIdx.x == 0) b.grad_sinks[blockIdx.x] = sum;
}

Status launch_sweeps(const AttentionBackwardParams& b, bool on_hopper, Stream stream) {
  if constexpr (kHasHopperKernels) {
    if (on_hopper) return launch_attention_sweeps_hopper(b, stream);
  }
  return launch_attention_sweeps<MmaProducts>(b, stream);
}

}  // namespace

Status launch_attention_backward(AttentionBackwardParams b, Stream stream) {
  const AttentionParams& p = b.forward;
  const unsigned num_heads = p.group_size.value * p.cache.num_heads;
  const bool on_hopper = describe_gpu(stream.device).is_hopper;
  print_config("backward of attention of ", p.num_tokens, " tokens in ", p.batch, " sequences, head dim ",
               p.cache.head_dim, ": ", on_hopper ? "Hopper" : "portable", " sweeps");

  if (p.num_tokens > 0) b.stats = stream.scratch<RowStats>(size_t{num_heads} * p.num_tokens);
  PYOPS_TRY(launch_sweeps(b, on_hopper, stream));
  if (!p.sinks && !p.q_offsets) return cudaSuccess;
  return launch_kernel<finish_kernel>({num_heads, kThreads}, stream, b);
}

}  // namespace pyops
