// Dispatches the backward pass of the MXFP4 experts, and holds the two small kernels that follow the sweeps. Every sum
// has a fixed order.

#include "experts/backward/sweeps.cuh"

namespace pyops {
namespace {

constexpr int kThreads = 128;

// A block owns a token. A warp ends a routing weight's gradient with dy . bias, and then all add up the terms for dx.
template <typename T>
__global__ void __launch_bounds__(kThreads) tokens_kernel(const __grid_constant__ ExpertsBackwardParams b) {
  const ExpertsParams& p = b.forward;
  const int hidden = p.down.num_rows, num_tiles = ceil_div(p.gate_up.num_rows / 2, kAtomSide);
  const int64_t first_slot = int64_t{blockIdx.x} * p.top_k.value, end_slot = first_slot + p.top_k.value;
  const T* grad_out = static_cast<const T*>(b.grad_out) + int64_t{blockIdx.x} * hidden;
  pdl_wait(), pdl_trigger();

  for (int64_t slot = first_slot + threadIdx.x / 32; slot < end_slot; slot += kThreads / 32) {
    float sum = 0;
    if (const uint32_t expert = p.ids[slot]; expert < p.num_experts) {
      for (int tile = lane_id(); tile < num_tiles; tile += 32) sum += b.weight_terms[slot * num_tiles + tile];
#pragma unroll 8
      for (int column = lane_id(); column < hidden; column += 32) {
        const uint32_t bias = load_bits(p.down.bias, p.down.bias_dtype, int64_t{expert} * hidden + column);
        sum = fmaf(static_cast<float>(grad_out[column]), bits_to_float(bias, p.down.bias_dtype), sum);
      }
    }
    sum = warp_reduce_sum<32>(sum);
    if (lane_id() == 0) b.grad_weights[slot] = sum;
  }

  for (int vector = threadIdx.x; vector < hidden / 4; vector += kThreads) {
    float4 total = {};
#pragma unroll 4
    for (int64_t slot = first_slot; slot < end_slot; ++slot) {
      const bool is_here = static_cast<uint32_t>(p.ids[slot]) < p.num_experts;
      const float4 term = is_here ? reinterpret_cast<const float4*>(b.terms + slot * hidden)[vector] : float4{};
      total.x += term.x, total.y += term.y, total.z += term.z, total.w += term.w;
    }
    static_cast<uint2*>(p.out)[int64_t{blockIdx.x} * (hidden / 4) + vector] = {pack<T>(total.x, total.y),
                                                                               pack<T>(total.z, total.w)};
  }
}

// A thread owns one of an expert's biases, of the first projection or else the second, and walks its positions.
template <typename T>
__global__ void __launch_bounds__(kThreads) biases_kernel(const __grid_constant__ ExpertsBackwardParams b) {
  const ExpertsParams& p = b.forward;
  const int64_t rows = p.gate_up.num_rows, hidden = p.down.num_rows;
  const int expert = blockIdx.y, column = blockIdx.x * kThreads + threadIdx.x;
  pdl_wait(), pdl_trigger();
  const int first = bounded_offset(p, p.expert_offsets[expert]), end = bounded_offset(p, p.expert_offsets[expert + 1]);
  float sum = 0;
  if (column < rows) {
#pragma unroll 8
    for (int position = first; position < end; ++position)
      sum += static_cast<float>(static_cast<const T*>(b.grad_gate_up)[position * rows + column]);
    b.grad_gate_up_bias[expert * rows + column] = sum;
  } else if (column < rows + hidden) {
#pragma unroll 8
    for (int position = first; position < end; ++position) {
      const auto [slot, weight] = Target::of(p, position);
      const T grad = static_cast<const T*>(b.grad_out)[p.top_k.quotient(slot) * hidden + column - rows];
      sum = fmaf(static_cast<float>(grad), weight, sum);
    }
    b.grad_down_bias[expert * hidden + column - rows] = sum;
  }
}

Status launch_sweeps(const ExpertsBackwardParams& b, bool on_hopper, Stream stream) {
  if constexpr (kHasHopperKernels) {
    if (on_hopper) return launch_experts_sweeps_hopper(b, stream);
  }
  return launch_experts_sweeps<MmaProducts>(b, stream);
}

}  // namespace

Status launch_mxfp4_experts_backward(ExpertsBackwardParams b, Stream stream) {
  const ExpertsParams& p = b.forward;
  const size_t slots = p.num_slots, hidden = p.down.num_rows, width = p.gate_up.num_rows / 2;
  const bool on_hopper = describe_gpu(stream.device).is_hopper;
  print_config("backward of mxfp4_experts, ", slots, " slots, ", p.num_experts, " experts of ", hidden, " by ", width,
               ": ", on_hopper ? "Hopper" : "portable", " sweeps");

  return visit_16_bit_type(p.dtype, [&]<typename T>(T) {
    if (slots > 0) {
      // A gate and its up take as much room as a float.
      b.terms = stream.scratch<float>(slots * (hidden + width + ceil_div<size_t>(width, kAtomSide)));
      b.grad_gate_up = b.terms + slots * hidden;
      b.weight_terms = b.terms + slots * (hidden + width);
      PYOPS_TRY(launch_sweeps(b, on_hopper, stream));
      PYOPS_TRY(launch_kernel<tokens_kernel<T>>({static_cast<unsigned>(p.num_tokens), kThreads}, stream, b));
    }
    if (!b.grad_gate_up_bias) return Status{cudaSuccess};
    const dim3 grid(ceil_div<unsigned>(2 * width + hidden, kThreads), p.num_experts);
    return launch_kernel<biases_kernel<T>>({grid, kThreads}, stream, b);
  });
}

}  // namespace pyops
