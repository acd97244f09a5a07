// Dispatches the MXFP4 experts' kernels, and holds the two small ones that come before and after the projections.

#include "experts/grouped_gemm.cuh"

namespace pyops {
namespace {

constexpr int kGatherPositions = 2;  // of a block
constexpr int kGatherThreads = 128;  // of a position
constexpr int kSumThreads = 128;

// Copies each position's token into swizzle atoms. Blocks take the experts' positions side by
// side, so that the slots of one token find it in L2. It also zeroes the Hopper GEMM's counters.
__global__ void __launch_bounds__(kGatherPositions* kGatherThreads)
    gather_kernel(const __grid_constant__ ExpertsParams p, char* atoms, int* counters) {
  constexpr int kBatch = 3;  // chunks whose loads are in flight together: they queue behind the GEMM's first weights
  const int run = blockIdx.x * gridDim.y + blockIdx.y;
  const int position = run * kGatherPositions + threadIdx.x / kGatherThreads;
  pdl_wait();
  if (run == 0) {
    for (int i = threadIdx.x; i <= p.num_experts; i += blockDim.x) counters[i] = 0;
    __threadfence(), __syncthreads();  // The GEMM draws its first tickets before its wait.
  }
  pdl_trigger();
  if (position >= p.num_slots) return;
  const int slot = slot_at(p, position);
  if (position >= bounded_offset(p, p.expert_offsets[p.num_experts])) return;  // Its expert is not here.
  const uint32_t expert = min(static_cast<uint32_t>(p.ids[slot]), p.num_experts);
  const int place = position - bounded_offset(p, p.expert_offsets[expert]), num_chunks = 4 * p.gate_up.num_blocks;
  const auto* row = static_cast<const uint4*>(p.x) + int64_t{p.top_k.quotient(slot)} * num_chunks;
  for (int first = threadIdx.x % kGatherThreads; first < num_chunks; first += kBatch * kGatherThreads) {
    uint32_t pairs[kBatch][4];
#pragma unroll
    for (int i = 0; i < 4 * kBatch; ++i) {
      const int chunk = min(first + i / 4 * kGatherThreads, num_chunks - 1);
      pairs[i / 4][i % 4] = input_pair(__ldca(row + chunk / 4 * 4 + i % 4), first % 4);
    }
#pragma unroll
    for (int i = 0, chunk = first; i < kBatch; ++i, chunk += kGatherThreads) {
      if (chunk < num_chunks)
        st_global(atoms + chunk_offset(p, position, place, chunk), reinterpret_cast<const uint4&>(pairs[i]));
    }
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

// Scratch memory, in parts that start on 128 bytes.
struct Workspace {
  char* activations;
  char* terms;
  char* gathered;
  int* counters;

  Workspace(const ExpertsParams& p, bool gathers, Stream stream) {
    const auto atom_bytes = [&](const Projection& matrix) {
      return size_t{kAtomRowBytes} * p.num_slots * ceil_div(matrix.num_blocks, kAtomBlocks);
    };
    const size_t term_bytes = sizeof(float) * p.num_slots * p.down.num_rows;
    const size_t gathered_bytes = gathers ? atom_bytes(p.gate_up) : 0,
                 counter_bytes = sizeof(int) * (p.num_experts + 1);
    activations = stream.scratch<char>(atom_bytes(p.down) + term_bytes + gathered_bytes + counter_bytes);
    terms = activations + atom_bytes(p.down), gathered = terms + term_bytes;
    counters = reinterpret_cast<int*>(gathered + gathered_bytes);
  }
};

constexpr bool is_gemm(ExpertsKernel kernel) {
  return kernel == ExpertsKernel::kGemm || kernel == ExpertsKernel::kGemmHopper;
}

Status launch_gather(const ExpertsParams& p, const Workspace& memory, Stream stream) {
  const unsigned num_runs = ceil_div(p.num_slots, kGatherPositions);
  const unsigned side_by_side =
      std::max<unsigned>(std::min<unsigned>(p.num_experts, num_runs), ceil_div(num_runs, 65535u));
  const dim3 grid{side_by_side, ceil_div(num_runs, side_by_side)};
  return launch_kernel<gather_kernel>({grid, kGatherPositions * kGatherThreads}, stream, p, memory.gathered,
                                      memory.counters);
}

Status launch_projections(ExpertsKernel kernel, const ExpertsParams& p, const Workspace& memory, Stream stream) {
  const Pass gate_up{p.gate_up, true, is_gemm(kernel) ? memory.gathered : p.x, memory.activations};
  const Pass down{p.down, false, memory.activations, memory.terms};
  if (is_gemm(kernel)) PYOPS_TRY(launch_gather(p, memory, stream));
  if constexpr (kHasHopperKernels) {
    if (kernel == ExpertsKernel::kGemvHopper) return launch_grouped_gemv_hopper(p, gate_up, down, stream);
    if (kernel == ExpertsKernel::kGemmHopper)
      return launch_grouped_gemm_hopper(p, gate_up, down, memory.counters, stream);
  }
  if (kernel == ExpertsKernel::kGemv) return launch_grouped_gemv(p, gate_up, down, stream);
  PYOPS_TRY(launch_grouped_gemm(p, gate_up, stream));
  return launch_grouped_gemm(p, down, stream);
}

}  // namespace

Status launch_mxfp4_experts(const ExpertsParams& p, Stream stream) {
  if (p.num_tokens == 0) return cudaSuccess;
  const int hidden = p.down.num_rows, width = p.gate_up.num_rows / 2;
  const ExpertsKernel kernel = choose_experts(p.num_tokens, p.top_k.value, p.num_experts, std::max(hidden, width),
                                              p.batch_invariant, describe_gpu(stream.device));
  static constexpr const char* kNames[] = {"Hopper slot GEMV", "grouped GEMV", "Hopper grouped GEMV", "grouped GEMM",
                                           "Hopper grouped GEMM"};
  print_config("mxfp4_experts, ", p.num_slots, " slots, ", p.num_experts, " experts of ", hidden, " by ", width, ": ",
               kNames[static_cast<int>(kernel)]);

  if constexpr (kHasHopperKernels) {
    if (kernel == ExpertsKernel::kSlotGemvHopper) return launch_slot_gemv_hopper(p, stream);
  }
  const Workspace memory(p, is_gemm(kernel), stream);
  PYOPS_TRY(launch_projections(kernel, p, memory, stream));

  const FastDivmod blocks_per_token(ceil_div(hidden, 4 * kSumThreads));
  const LaunchShape shape{static_cast<unsigned>(p.num_tokens) * blocks_per_token.value, kSumThreads};
  return visit_16_bit_type(p.dtype, [&]<typename T>(T) {
    return launch_kernel<sum_kernel<T>>(shape, stream, p, reinterpret_cast<const float4*>(memory.terms),
                                        blocks_per_token);
  });
}

}  // namespace pyops
