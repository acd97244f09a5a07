// The experts of one token, whose slots share no expert. expert_kernels.cuh has the formula.
//
// A block owns the same rows of every slot's expert, so it adds up the terms itself. An item is a pair of rows for one
// slot. Each warp streams items through a stage of its own, and its lane i fetches and finishes its i-th.
// A lane decodes a block of 32 weights at a time. So an mma's M is eight stretches of K in each row, its N the same
// stretches of the token, and a row's sum is that of the diagonal.
//
// One stage is enough, as it refills while the warp works from registers. More would queue ahead of the inputs.

#include "common/pipeline.cuh"
#include "experts/expert_kernels.cuh"

namespace pyops {
namespace {

template <bool kGateUp>
constexpr int kPassWarps = kGateUp ? 12 : 16;
constexpr int kSteps = kMaxGemvColumns / (32 * kBlockValues);
constexpr int kInputVectors = kMaxGemvColumns / 8;  // In shared memory an input is [kSteps][4 words][32 lanes].
constexpr int kScalesOffset = 2 * kSteps * 32 * kBlockBytes;
constexpr int kStageBytes = kScalesOffset + 2 * kSteps * 32 + 16;  // The scales may start anywhere in 16 bytes.

struct SlotPass : Pass {
  int pairs;  // of a block. The first `longer` have one more.
  int longer;
};

// Past their ends, the inputs are zeros.
template <int kWarps>
PYOPS_DEVICE void load_inputs(const Pass& pass, int num_inputs, uint4* inputs) {
  const int num_vectors = 4 * pass.matrix.num_blocks;
#pragma unroll 1
  for (int vector = threadIdx.x; vector < kInputVectors; vector += 32 * kWarps) {
    uint4 loaded[kMaxSlotGemvSlots] = {};
#pragma unroll
    for (int i = 0; i < kMaxSlotGemvSlots; ++i)
      if (i < num_inputs && vector < num_vectors)
        loaded[i] = static_cast<const uint4*>(pass.inputs)[i * num_vectors + vector];
    uint4* target = inputs + vector / 128 * 128 + vector % 4 * 32 + vector / 4 % 32;
#pragma unroll
    for (int i = 0; i < kMaxSlotGemvSlots; ++i) {
      const uint4& v = loaded[i];
      if (i < num_inputs)
        target[i * kInputVectors] = {input_pair(v, 0), input_pair(v, 1), input_pair(v, 2), input_pair(v, 3)};
    }
  }
}

// The next layer's first block needs the registers that this leaves.
template <typename T, bool kGateUp>
__global__ void PYOPS_MAX_REGISTERS(32 * kPassWarps<kGateUp>, 72)
    slot_gemv_kernel(const __grid_constant__ ExpertsParams p, const __grid_constant__ SlotPass pass) {
  constexpr int kWarps = kPassWarps<kGateUp>;
  __shared__ Mbarrier barriers[kWarps];
  extern __shared__ uint4 inputs[];  // then the warps' stages, and the items' diagonals
  const Projection& matrix = pass.matrix;
  const int lane = lane_id(), warp = warp_id();
  const int num_blocks = matrix.num_blocks, num_inputs = kGateUp ? 1 : p.num_slots;
  const int num_pairs = pass.pairs + (blockIdx.x < pass.longer), num_items = p.num_slots * num_pairs;
  const int item = warp + lane * kWarps, slot = settled(item / num_pairs);
  const int first_pair = blockIdx.x * pass.pairs + min(blockIdx.x, pass.longer),
            pair = first_pair + item - slot * num_pairs;
  const int input = kGateUp ? 0 : slot;
  char* all_stages = reinterpret_cast<char*>(inputs + num_inputs * kInputVectors);
  const uint32_t stage = shared_address(all_stages) + warp * kStageBytes;
  auto* diagonals = reinterpret_cast<float2(*)[8]>(all_stages + kWarps * kStageBytes);
  Mbarrier& barrier = barriers[warp];

  // Lanes read on past a row's end, against zeros, and should find no odd blocks there.
#pragma unroll 1
  for (int byte = 16 * lane; byte < kStageBytes; byte += 16 * 32) {
    const uint32_t fill = byte < kScalesOffset ? 0 : 0x7f7f7f7f;
    st_shared_v4(stage + byte, {fill, fill, fill, fill});
  }
  if (lane == 0) barrier.init(1);
  fence_proxy_async();

  // The first pass has waited for the routing and the weights, so the second reads them early: see load_early().
  warm_up(p, p.x), warm_up(pass, p.x);
  if (kGateUp) pdl_wait();
  const uint32_t expert = item < num_items ? load_early(p.ids + slot) : -1;
  const bool has_item = expert < p.num_experts;
  const uint32_t row = expert * matrix.num_rows + 2 * pair, first_block = row * num_blocks;
  const int scales_skip = first_block & 15;
  const auto fetch = [&] {
    if (has_item) {
      barrier.tma_load_1d(stage, matrix.blocks + int64_t{first_block} * kBlockBytes, 2 * num_blocks * kBlockBytes);
      barrier.tma_load_1d(stage + kScalesOffset, matrix.scales + first_block - scales_skip,
                          (scales_skip + 2 * num_blocks + 15) & -16);
    }
    barrier.arrive();
  };
  __syncwarp();
  if (lane == 0) fetch();
  if (!kGateUp) pdl_wait();
  load_inputs<kWarps>(pass, num_inputs, inputs);
  BiasPair biases{};
  if (has_item) biases.load(matrix, row);
  const float weight = !kGateUp && has_item ? p.weights[slot] : 0;
  __syncthreads();

  uint32_t odd_items = 0;
  const int own_facts = has_item ? input * kInputVectors * 16 + scales_skip : -1,
            count = ceil_div(num_items - warp, kWarps);
#pragma unroll 1
  for (int index = 0; index < count; ++index) {
    if (!kGateUp || index + 1 >= count) pdl_trigger();
    const int facts = __shfl_sync(kAllLanes, own_facts, index);
    const uint32_t first_scale = stage + kScalesOffset + (facts & 15) + lane;
    uint4 blocks[kSteps][2];
    uint32_t scales[kSteps][2];
    barrier.wait(index % 2);
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      blocks[i / 2][i % 2] = ld_shared_v4(stage + (i % 2 * num_blocks + lane) * kBlockBytes + i / 2 * 32 * kBlockBytes);
      scales[i / 2][i % 2] = ld_shared_u8(first_scale + i % 2 * num_blocks + i / 2 * 32);
    }
    fence_proxy_async(), __syncwarp();
    if (lane == index + 1) fetch();
    if (facts < 0) continue;
    if (Mxfp4<T>::drop_odd(scales, blocks)) odd_items |= 1 << index;

    float c[2][4] = {};
    const uint32_t own_inputs = shared_address(inputs + lane) + (facts & -16);
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const int step = i / 4, word = i % 4;
      const auto& words = reinterpret_cast<const uint32_t (&)[2][4]>(blocks[step]);
      const uint4 b = ld_shared_v4(own_inputs + 32 * 16 * i);
      uint32_t a[2][4];
      Mxfp4<T>::decode(a, words[0][word], words[1][word], Mxfp4<T>::factor(scales[step][0]),
                       Mxfp4<T>::factor(scales[step][1]));
      mma<T>(c[0], a[0], b.x, b.y), mma<T>(c[1], a[1], b.z, b.w);
    }
    const auto diagonal = [&](int i) { return lane / 4 % 2 ? c[0][i + 1] + c[1][i + 1] : c[0][i] + c[1][i]; };
    if (lane % 4 == lane / 8) diagonals[warp + index * kWarps][lane / 4] = {diagonal(0), diagonal(2)};
  }
  pdl_trigger();

  float2 term = {};
  const auto finish = [&](auto first, auto second) {
    const float2 bias = biases.values(matrix);
    if constexpr (kGateUp) {
      static_cast<T*>(pass.outputs)[slot * (matrix.num_rows / 2) + pair] = swiglu(p, first + bias.x, second + bias.y);
    } else {
      term = make_float2((first + bias.x) * weight, (second + bias.y) * weight);
    }
  };
  __syncwarp();
  float2 sum = {};
  if (has_item) {
    for (const float2& part : diagonals[item]) sum.x += part.x, sum.y += part.y;
    sum = {Mxfp4<T>::kUnit * sum.x, Mxfp4<T>::kUnit * sum.y};
    finish(sum.x, sum.y);
  }
  for (odd_items = __reduce_or_sync(kAllLanes, odd_items); odd_items != 0; odd_items &= odd_items - 1) [[unlikely]] {
    const int owner = __ffs(odd_items) - 1;
    const T* values =
        static_cast<const T*>(pass.inputs) + __shfl_sync(kAllLanes, input, owner) * num_blocks * kBlockValues;
    const double2 part =
        odd_products<T>(matrix, __shfl_sync(kAllLanes, row, owner), 1 << lane, [&](int k) { return values[k]; });
    const double first = warp_reduce_sum<32>(part.x), second = warp_reduce_sum<32>(part.y);
    if (lane == owner) finish(sum.x + first, sum.y + second);
  }
  if constexpr (kGateUp) return;

  // Adds the terms in the order of the choices, and rounds once.
  if (item < num_items) diagonals[item][0] = term;
  __syncthreads();
  if (slot != 0) return;
#pragma unroll 3
  for (int i = 1; i < p.num_slots; ++i)
    term.x += diagonals[item + i * num_pairs][0].x, term.y += diagonals[item + i * num_pairs][0].y;
  static_cast<uint32_t*>(p.out)[first_pair + item] = pack<T>(term.x, term.y);
}

}  // namespace

Status launch_slot_gemv_hopper(const ExpertsParams& p, Stream stream) {
  void* activations = stream.scratch<uint16_t>(int64_t{p.num_slots} * (p.gate_up.num_rows / 2));
  const auto launch = [&]<bool kGateUp>(const Pass& pass) {
    constexpr int kWarps = kPassWarps<kGateUp>;
    const int num_pairs = pass.matrix.num_rows / 2, num_sms = sms_of_short_kernel(describe_gpu(stream.device));
    const int num_blocks = std::clamp(num_sms, ceil_div(num_pairs, 32 * kWarps / p.num_slots), num_pairs);
    const SlotPass plan{pass, num_pairs / num_blocks, num_pairs % num_blocks};
    const int shared_bytes = (kGateUp ? 1 : p.num_slots) * kInputVectors * sizeof(uint4) + kWarps * kStageBytes +
                             p.num_slots * (plan.pairs + 1) * 8 * sizeof(float2);
    // Two blocks of the first pass would fit on an SM, and go there while a large router still holds many others.
    const int least_bytes = kGateUp ? kHopperSharedBytes / 2 + 1024 : 0;
    const LaunchShape shape{static_cast<unsigned>(num_blocks), 32 * kWarps, std::max(shared_bytes, least_bytes)};
    return visit_16_bit_type(p.dtype, [&]<typename T>(T) {
      return launch_kernel<slot_gemv_kernel<T, kGateUp>, kAllSharedBytes>(shape, stream, p, plan);
    });
  };
  PYOPS_TRY(launch.operator()<true>({p.gate_up, true, p.x, activations}));
  return launch.operator()<false>({p.down, false, activations});
}

}  // namespace pyops
