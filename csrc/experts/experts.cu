// Dispatches the MXFP4 experts' kernels, and holds the two small ones that come before and after the projections.

#include "experts/grouped_gemm.cuh"

namespace pyops {
namespace {

constexpr int kGatherWarps = 8;
constexpr int kSumThreads = 128;

// Copies each position's token into swizzle atoms, a warp to a position. Blocks take the experts' positions side by
// side, so that the slots of one token find it in L2.
__global__ void __launch_bounds__(32 * kGatherWarps)
    gather_kernel(const __grid_constant__ ExpertsParams p, char* atoms) {
  const int run = blockIdx.x * gridDim.y + blockIdx.y;
  const int position = run * kGatherWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  pdl_wait(), pdl_trigger();
  if (position >= p.num_slots) return;
  const int slot = slot_at(p, position);
  const uint32_t expert = p.ids[slot];
  if (expert >= p.num_experts) return;
  const int place = position - bounded_offset(p, p.expert_offsets[expert]);
  const auto* row = static_cast<const uint4*>(p.x) + int64_t{p.top_k.quotient(slot)} * 4 * p.gate_up.num_blocks;
#pragma unroll 3
  for (int chunk = lane; chunk < 4 * p.gate_up.num_blocks; chunk += 32) {
    uint32_t pairs[4];
    for (int i = 0; i < 4; ++i) pairs[i] = input_pair(__ldca(row + chunk / 4 * 4 + i), lane % 4);
    st_global(atoms + chunk_offset(p, position, place, chunk), uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
  }
}

// Adds each token's terms in the order of its choices, and rounds once. A thread has four columns.
template <typename T>
__global__ void __launch_bounds__(kSumThreads)
    sum_kernel(const __grid_constant__ ExpertsParams p, const float4* terms, FastDivmod blocks_per_token) {
  const int token = blocks_per_token.quotient(blockIdx.x), row_vectors = p.down.num_rows / 4;
  const int vector = blocks_per_token.remainder(blockIdx.x) * kSumThreads + threadIdx.x;
  const int first_slot = token * p.top_k.value, lane = threadIdx.x % 32;
  // Early: the second pass has waited for the routing.
  const bool is_here =
      lane < p.top_k.value && static_cast<uint32_t>(load_early(p.ids + first_slot + lane)) < p.num_experts;
  uint32_t choices = __ballot_sync(kAllLanes, is_here);
  pdl_wait(), pdl_trigger();
  if (vector >= row_vectors) return;

  float4 total = {};
  for (terms += int64_t{first_slot} * row_vectors + vector; choices != 0; choices >>= 4, terms += 4 * row_vectors) {
    float4 four[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) four[i] = choices >> i & 1 ? __ldcg(terms + i * row_vectors) : float4{};
#pragma unroll
    for (const float4& term : four) total.x += term.x, total.y += term.y, total.z += term.z, total.w += term.w;
  }
  static_cast<uint2*>(p.out)[int64_t{token} * row_vectors + vector] = {pack<T>(total.x, total.y),
                                                                       pack<T>(total.z, total.w)};
}

Status launch_gemm(ExpertsKernel kernel, const ExpertsParams& p, const Pass& pass, Stream stream) {
  if constexpr (kHasHopperKernels) {
    if (kernel == ExpertsKernel::kGemmHopper) return launch_grouped_gemm_hopper(p, pass, stream);
  }
  return launch_grouped_gemm(p, pass, stream);
}

Status launch_projections(ExpertsConfig config, const ExpertsParams& p, char* activations, char* terms, Stream stream) {
  const Pass gate_up{p.gate_up, true, p.x, activations}, down{p.down, false, activations, terms};
  if constexpr (kHasHopperKernels) {
    if (config.gate_up == ExpertsKernel::kGemvHopper) return launch_grouped_gemv_hopper(p, gate_up, down, stream);
  }
  if (config.gate_up == ExpertsKernel::kGemv) return launch_grouped_gemv(p, gate_up, down, stream);

  const unsigned num_runs = ceil_div(p.num_slots, kGatherWarps);
  const unsigned side_by_side = std::max<unsigned>(p.num_experts, ceil_div(num_runs, 65535u));
  const dim3 grid{side_by_side, ceil_div(num_runs, side_by_side)};
  PYOPS_TRY(launch_kernel<gather_kernel>({grid, 32 * kGatherWarps}, stream, p, terms));
  PYOPS_TRY(launch_gemm(config.gate_up, p, {p.gate_up, true, terms, activations}, stream));
  return launch_gemm(config.down, p, down, stream);
}

}  // namespace

Status launch_mxfp4_experts(const ExpertsParams& p, ScratchAllocator& scratch, Stream stream) {
  if (p.num_tokens == 0) return cudaSuccess;
  const int hidden = p.down.num_rows, width = p.gate_up.num_rows / 2;
  const ExpertsConfig config = choose_experts(p.num_tokens, p.top_k.value, p.num_experts, hidden, width,
                                              p.batch_invariant, describe_gpu(stream.device));
  static constexpr const char* kNames[] = {"Hopper slot GEMV", "grouped GEMV", "Hopper grouped GEMV", "grouped GEMM",
                                           "Hopper grouped GEMM"};
  print_config("mxfp4_experts, ", p.num_slots, " slots, ", p.num_experts, " experts of ", hidden, " by ", width, ": ",
               kNames[static_cast<int>(config.gate_up)], ", then ", kNames[static_cast<int>(config.down)]);

  if constexpr (kHasHopperKernels) {
    if (config.gate_up == ExpertsKernel::kSlotGemvHopper) return launch_slot_gemv_hopper(p, scratch, stream);
  }

  // The terms take the place of the gathered tokens, which are no larger.
  const size_t activation_bytes = size_t{kAtomRowBytes} * p.num_slots * ceil_div(p.down.num_blocks, kAtomBlocks);
  const size_t term_bytes = sizeof(float) * p.num_slots * hidden;
  char* activations = static_cast<char*>(scratch.allocate(activation_bytes + term_bytes));
  char* terms = activations + activation_bytes;
  PYOPS_TRY(launch_projections(config, p, activations, terms, stream));

  const FastDivmod blocks_per_token(ceil_div(hidden, 4 * kSumThreads));
  const LaunchShape shape{static_cast<unsigned>(p.num_tokens) * blocks_per_token.value, kSumThreads};
  return visit_16_bit_type(p.dtype, [&]<typename T>(T) {
    return launch_kernel<sum_kernel<T>>(shape, stream, p, reinterpret_cast<const float4*>(terms), blocks_per_token);
  });
}

}  // namespace pyops
