// The experts for a few tokens each, where the time is that of reading the weights.
//
// A tile is 16 rows of one expert, for a group of up to 16 tokens: one contiguous run of memory. All the tiles are laid
// end to end, and each block takes an equal share. Its warps divide the columns, so that each keeps its part of the
// group's inputs in registers, and weights go from L2 straight to the registers that decode them. They meet only
// after a round of several tiles, when each adds up the sums of one tile and octet. They take turns to keep L2 some tiles
// ahead, and as the first projection ends they start on the second.

#include "moe/expert_kernels.cuh"

namespace pyops {
namespace {

constexpr int kTileRows = 16;
constexpr int kOctets = 2;  // of tokens
constexpr int kSteps = 2;   // a step is four blocks of each row: one for each lane of a quad
constexpr int kWarpBlocks = 4 * kSteps;
constexpr int kMaxWarps = 12;

constexpr int kGroupSize = 8 * kOctets;

struct FewPass : Pass {
  int num_blocks;      // of its grid
  Divisor num_tiles;   // of a group
  int tiles_ahead;
};

// A block's tiles.
struct Share {
  int group;
  int tile;
  int count;

  PYOPS_DEVICE Share(const FewPass& pass, int num_groups) {
    const uint32_t total = num_groups * pass.num_tiles.value;
    const uint32_t each = total / pass.num_blocks, extra = total % pass.num_blocks;
    const int first = blockIdx.x * each + min(blockIdx.x, extra);
    group = pass.num_tiles.quotient(first), tile = pass.num_tiles.remainder(first);
    count = blockIdx.x < pass.num_blocks ? each + (blockIdx.x < extra) : 0;
  }
};

// A warp calls this, for the share's tile `index`.
PYOPS_DEVICE void prefetch_tile(const ExpertsParams& p, const FewPass& pass, const Groups& groups,
                                const Share& share, int index) {
  if (index >= share.count) return;
  const int expert = groups.find(share.group + pass.num_tiles.quotient(share.tile + index), p.num_experts, kGroupSize).expert;
  const Projection& matrix = pass.matrix;
  const int64_t row = int64_t{expert} * matrix.num_rows + pass.num_tiles.remainder(share.tile + index) * kTileRows;
  const int tile_blocks = kTileRows * matrix.num_blocks;
  prefetch_l2(static_cast<const char*>(matrix.bias) + (row + threadIdx.x % kTileRows) * size_in_bytes(matrix.bias_dtype));
  prefetch_l2_range(matrix.scales + row * matrix.num_blocks, tile_blocks);
  prefetch_l2_range(matrix.blocks + row * matrix.num_blocks * kBlockBytes, tile_blocks * kBlockBytes);
}

// A thread's part of a tile.
template <typename T>
struct Weights {
  uint4 blocks[kSteps][2];
  uint32_t scales[kSteps][2];

  // Blocks past the rows' end stay as they are.
  PYOPS_DEVICE void clear() {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) blocks[i / 2][i % 2] = {}, scales[i / 2][i % 2] = 127;
  }

  // `index` is that of the thread's first block in the whole matrix, and `first_block` in its row.
  PYOPS_DEVICE void load(const Projection& matrix, int64_t index, int first_block) {
#pragma unroll
    for (int i = 0; i < 2; ++i, index += matrix.num_blocks) {
      const uint4* row_blocks = settled(reinterpret_cast<const uint4*>(matrix.blocks) + index);
      const uint8_t* row_scales = settled(matrix.scales + index);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (first_block + 4 * step >= matrix.num_blocks) continue;
        blocks[step][i] = load_once(row_blocks + 4 * step), scales[step][i] = row_scales[4 * step];
      }
    }
  }

  PYOPS_DEVICE bool fit() const {
    uint32_t furthest = 0;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) furthest = max(furthest, scales[i / 2][i % 2] - Mxfp4<T>::kLeastScale);
    if (furthest <= Mxfp4<T>::kMostScale - Mxfp4<T>::kLeastScale) [[likely]]
      return true;
    bool all = true;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) all &= Mxfp4<T>::fits(scales[i / 2][i % 2], blocks[i / 2][i % 2]);
    return all;
  }
};

template <typename T>
PYOPS_DEVICE const T* input_row(const ExpertsParams& p, const Pass& pass, int position) {
  const int64_t row = pass.is_gate_up ? p.top_k.quotient(slot_at(p, position)) : position;
  return static_cast<const T*>(pass.inputs) + row * pass.matrix.num_blocks * kBlockValues;
}

template <typename T>
PYOPS_DEVICE T* activation_of(const Pass& pass, int position, int row) {
  return static_cast<T*>(pass.outputs) + int64_t{position} * (pass.matrix.num_rows / 2) + row / 2;
}

// A thread's part of a group's inputs: for a token of each octet, the columns of its blocks.
template <typename T>
struct Inputs {
  uint32_t pairs[kOctets][kSteps][4][4];

  PYOPS_DEVICE void load(const ExpertsParams& p, const Pass& pass, const Group& group, int first_block) {
    const uint4* rows[kOctets];
    uint4 vectors[kOctets][kSteps][4];
    const int column = threadIdx.x % 32 / 4;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const int position = group.first + min(8 * octet + column, group.count - 1);
      rows[octet] = reinterpret_cast<const uint4*>(input_row<T>(p, pass, position)) + 4 * first_block;
    }
#pragma unroll
    for (int i = 0; i < kOctets * kSteps * 4; ++i) {
      const int octet = i / 4 / kSteps, step = i / 4 % kSteps, word = i % 4;
      const bool exists = 8 * octet + column < group.count && first_block + 4 * step < pass.matrix.num_blocks;
      vectors[octet][step][word] = exists ? rows[octet][16 * step + word] : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kOctets * kSteps * 16; ++i) {
      const int octet = i / 16 / kSteps, step = i / 16 % kSteps, word = i / 4 % 4;
      pairs[octet][step][word][i % 4] = input_pair(vectors[octet][step][word], i % 4);
    }
  }

  template <int kUsedOctets>
  PYOPS_DEVICE void multiply(float (&sums)[kOctets][4], const Weights<T>& weights, int blocks_left) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (4 * step >= blocks_left) break;
      const auto& words = reinterpret_cast<const uint32_t(&)[2][4]>(weights.blocks[step]);
      const uint32_t factors[] = {Mxfp4<T>::factor(weights.scales[step][0]), Mxfp4<T>::factor(weights.scales[step][1])};
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        uint32_t a[2][4];
        Mxfp4<T>::decode(a, words[0][word], words[1][word], factors[0], factors[1]);
#pragma unroll
        for (int i = 0; i < 2 * kUsedOctets; ++i) {
          const int half = i / kUsedOctets, octet = i % kUsedOctets;
          mma<T>(sums[octet], a[half], pairs[octet][step][word][2 * half], pairs[octet][step][word][2 * half + 1]);
        }
      }
    }
  }
};

template <typename T>
PYOPS_DEVICE void finish_tiles_exactly(const ExpertsParams& p, const Pass& pass, const Group& group, int first_row, int num_rows) {
#pragma unroll 1
  for (int i = threadIdx.x; i < kGroupSize * num_rows / 2; i += blockDim.x) {
    const int row = first_row + i / kGroupSize * 2, position = group.first + i % kGroupSize;
    if (i % kGroupSize >= group.count) continue;
    const T* inputs = input_row<T>(p, pass, position);
    finish_exactly(
        p, pass, group.expert, row, position, [&](int column) { return inputs[column]; },
        activation_of<T>(pass, position, row));
  }
}

// Adds up the warps' sums for an octet of tokens, and finishes this thread's two rows of them.
template <typename T>
PYOPS_DEVICE void finish_octet(const ExpertsParams& p, const Pass& pass, const Group& group, int row, int column,
                               const float4* sums, const Target (&targets)[2]) {
  BiasPair biases;
  biases.load(pass.matrix, int64_t{group.expert} * pass.matrix.num_rows + row);
  float totals[4] = {};
#pragma unroll
  for (int warp = 0; warp < kMaxWarps; ++warp) {
    const float4 part = 32 * warp < blockDim.x ? sums[32 * warp] : float4{};
    totals[0] += part.x, totals[1] += part.y, totals[2] += part.z, totals[3] += part.w;
  }
  const float2 bias = biases.values(pass.matrix);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (column + i == group.count) break;
    const float first = fmaf(totals[i], Mxfp4<T>::kUnit, bias.x), second = fmaf(totals[i + 2], Mxfp4<T>::kUnit, bias.y);
    if (pass.is_gate_up) {
      *activation_of<T>(pass, group.first + column + i, row) = swiglu(p, first, second);
    } else {
      store_terms(pass, targets[i].slot, row, first * targets[i].weight, second * targets[i].weight);
    }
  }
}

// With kWide, rows are longer than the warps' registers, and each tile loads the inputs again, a stretch at a time.
template <typename T, bool kWide>
__global__ void __launch_bounds__(32 * kMaxWarps, 1)
    few_tokens_kernel(const __grid_constant__ ExpertsParams p, const __grid_constant__ FewPass pass,
                      const __grid_constant__ FewPass next_pass) {
  __shared__ Groups groups;
  extern __shared__ float4 partial_sums[];  // [the warp that adds them up, the warp that made them, lane]
  const Projection& matrix = pass.matrix;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), num_warps = blockDim.x / 32;
  const int own_block = warp * kWarpBlocks + lane % 4, stretch = num_warps * kWarpBlocks;

  // The first pass has waited for the routing and the weights, so the second need wait only for the activations.
  warm_up(p, p.x), warm_up(pass, p.x), warm_up(next_pass, p.x);
  if (pass.is_gate_up) wait_for_earlier_kernels();
  groups.plan(p, kGroupSize);
  const Share share(pass, groups.count());
  int turn = warp;  // the next tile that this warp prefetches
  const auto prefetch_up_to = [&](int end) {
#pragma unroll 1
    for (; turn < end; turn += num_warps) {
      if (turn < share.count) {
        prefetch_tile(p, pass, groups, share, turn);
      } else if (pass.is_gate_up) {
        prefetch_tile(p, next_pass, groups, Share(next_pass, groups.count()), turn - share.count);
      }
    }
  };
  prefetch_up_to(pass.tiles_ahead);
  if (!pass.is_gate_up) wait_for_earlier_kernels();

  Weights<T> next;
  next.clear();
#pragma unroll 1
  for (int done = 0, group_index = share.group, tile = share.tile; done < share.count; ++group_index, tile = 0) {
    const Group group = groups.find(group_index, p.num_experts, kGroupSize);
    const int end_tile = min(pass.num_tiles.value, tile + share.count - done);
    int64_t index = (int64_t{group.expert} * matrix.num_rows + tile * kTileRows + lane / 4 * 2) * matrix.num_blocks + own_block;
    if constexpr (kWide) next.clear();
    next.load(matrix, index, own_block);
    Inputs<T> inputs;
    if constexpr (!kWide) inputs.load(p, pass, group, own_block);

    const int octets_shift = group.count > 8, column = 8 * (warp & octets_shift) + lane % 4 * 2;
    Target targets[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!pass.is_gate_up && column + i < group.count) targets[i] = Target::of(p, group.first + column + i);
    }

#pragma unroll 1
    while (tile < end_tile) {
      const int first_tile = tile, round_end = min(end_tile, tile + (num_warps >> octets_shift));
      bool fit = true;
#pragma unroll 1
      for (float4* target = partial_sums + threadIdx.x; tile < round_end; ++tile, target += blockDim.x << octets_shift) {
        prefetch_up_to(++done + pass.tiles_ahead);
        float sums[kOctets][4] = {};
        int first = 0;
        do {
          const Weights<T> weights = next;
          if constexpr (kWide) next.clear(), inputs.load(p, pass, group, first + own_block);
          if (kWide && first + stretch < matrix.num_blocks) {
            next.load(matrix, index + first + stretch, own_block + first + stretch);
          } else if (tile + 1 < end_tile) {
            next.load(matrix, index += kTileRows * matrix.num_blocks, own_block);
          }
          fit &= weights.fit();
          const int blocks_left = matrix.num_blocks - first - warp * kWarpBlocks;
          if (octets_shift == 0) {
            inputs.template multiply<1>(sums, weights, blocks_left);
          } else {
            inputs.template multiply<2>(sums, weights, blocks_left);
          }
        } while (kWide && (first += stretch) < matrix.num_blocks);
        target[0] = reinterpret_cast<const float4&>(sums[0]);
        if (octets_shift > 0) target[blockDim.x] = reinterpret_cast<const float4&>(sums[1]);
      }

      const int own_tile = first_tile + (warp >> octets_shift);
      if (!__syncthreads_and(fit)) [[unlikely]] {
        finish_tiles_exactly<T>(p, pass, group, first_tile * kTileRows, (round_end - first_tile) * kTileRows);
      } else if (own_tile < round_end && column < group.count) {
        finish_octet<T>(p, pass, group, own_tile * kTileRows + lane / 4 * 2, column,
                        partial_sums + warp * blockDim.x + lane, targets);
      }
      __syncthreads();
    }
  }
}

constexpr int shared_bytes(int num_warps) { return num_warps * num_warps * 32 * sizeof(float4); }
static_assert(shared_bytes(kMaxWarps) + sizeof(Groups) <= kPortableSharedBytes);

int warps_for(const Projection& matrix) {
  const int wanted = ceil_div(matrix.num_blocks, kWarpBlocks);
  return std::max(kOctets, ceil_div(wanted, ceil_div(wanted, kMaxWarps)));
}

}  // namespace

Status launch_few_tokens(const ExpertsParams& p, void* activations, float* terms, Queue queue) {
  const int kBytesAhead = tune("AHEAD", 96) << 10;  // of each SM
  const auto prepare = [&](const Pass& pass) {
    const int blocks_per_sm = kMaxWarps / warps_for(pass.matrix);
    const int tile_bytes = kTileRows * pass.matrix.num_blocks * kBlockBytes;
    return FewPass{pass, blocks_per_sm * device_attribute<cudaDevAttrMultiProcessorCount>(queue.device),
                   Divisor(pass.matrix.num_rows / kTileRows), std::max(1, kBytesAhead / blocks_per_sm / tile_bytes)};
  };
  const FewPass passes[] = {prepare({p.gate_up, true, p.x, activations}), prepare({p.down, false, activations, terms})};
  for (const FewPass& pass : passes) {
    const int num_warps = warps_for(pass.matrix);
    const LaunchShape shape{static_cast<unsigned>(pass.num_blocks), 32u * num_warps,
                            shared_bytes(num_warps)};
    PYOPS_TRY(visit_16_bit_type(p.dtype, [&]<typename T>(T) {
      return visit_bool(pass.matrix.num_blocks > num_warps * kWarpBlocks, [&](auto wide) {
        return launch_kernel<few_tokens_kernel<T, wide>, shared_bytes(kMaxWarps)>(shape, queue, p, pass, passes[1]);
      });
    }));
  }
  return cudaSuccess;
}

}  // namespace pyops
