// The experts for a few tokens each, where the time is that of reading the weights.
//
// A tile is 16 rows of one expert, for a group of up to 16 tokens: one contiguous run of memory. All the tiles are laid
// end to end, and each block streams an equal share through a ring in shared memory. Its warps divide the columns, so
// that each keeps its part of the group's inputs in registers. After a round of several tiles, each warp adds up all
// the warps' sums for one tile and one octet of tokens.

#include "common/ring.cuh"
#include "moe/expert_kernels.cuh"

namespace pyops {
namespace {

constexpr int kTileRows = 16;
constexpr int kOctets = 2;
constexpr int kGroupSize = 8 * kOctets;
constexpr int kSteps = 2;  // a step is four blocks of each row: one for each lane of a quad
constexpr int kWarpBlocks = 4 * kSteps;
constexpr int kMaxWarps = 12;
constexpr int kMostSharedBytes = 222 * 1024;

// A tile in shared memory is its blocks, then its scales.
constexpr int block_bytes(const Projection& matrix) { return kTileRows * matrix.num_blocks * kBlockBytes; }
constexpr int scale_bytes(const Projection& matrix) { return kTileRows * matrix.num_blocks; }
constexpr int tile_bytes(const Projection& matrix) { return (block_bytes(matrix) + scale_bytes(matrix) + 127) & -128; }

struct FewPass : Pass {
  Divisor grid;
  Divisor num_tiles;  // of a group
  int round_octets;   // how many sums fit in shared memory
  int skip, ahead;  // TUNING
  unsigned long long* stamps;
};

// Walks a block's share of the tiles. Whole warps use it.
class Tiles {
 public:
  int left;
  int group;
  int tile;

  PYOPS_DEVICE Tiles(const FewPass& pass, const Groups& groups) {
    const int total = groups.count() * pass.num_tiles.value, block = blockIdx.x;
    const int each = pass.grid.quotient(total), extra = pass.grid.remainder(total);
    const int first = block * each + min(block, extra);
    group = pass.num_tiles.quotient(first), tile = pass.num_tiles.remainder(first);
    left = block < pass.grid.value ? each + (block < extra) : 0;
  }

  // The next tile's first row, counted over all the experts.
  PYOPS_DEVICE int take(const ExpertsParams& p, const FewPass& pass, const Groups& groups) {
    if (expert_ < 0) expert_ = groups.find(group, p.num_experts, kGroupSize).expert;
    const int row = expert_ * pass.matrix.num_rows + tile * kTileRows;
    if (--left, ++tile == pass.num_tiles.value) tile = 0, ++group, expert_ = -1;
    return row;
  }

 private:
  int expert_ = -1;
};

// A thread's part of a tile.
template <typename T>
struct Weights {
  uint4 blocks[kSteps][2];
  uint32_t scales[kSteps][2];

  // A lane past the end of the rows repeats their last block, and has zeros for inputs.
  PYOPS_DEVICE Weights(const Projection& matrix, const uint8_t* tile, int first_block) {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int row = threadIdx.x % 32 / 4 * 2 + i % 2;
      const int index = row * matrix.num_blocks + min(first_block + i / 2 * 4, matrix.num_blocks - 1);
      blocks[i / 2][i % 2] = reinterpret_cast<const uint4*>(tile)[index];
      scales[i / 2][i % 2] = tile[block_bytes(matrix) + index];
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

template <typename T, int kStages, bool kBulk>
__global__ void __launch_bounds__(32 * kMaxWarps, 1)
    few_tokens_kernel(const __grid_constant__ ExpertsParams p, const __grid_constant__ FewPass pass,
                      const __grid_constant__ FewPass next_pass) {
  __shared__ Groups groups;
  __shared__ Barrier filled[kStages];
  extern __shared__ __align__(128) uint8_t ring[];
  const Projection& matrix = pass.matrix;
  // By the warp that will add them up, then by the thread that made them.
  float4* partial_sums = reinterpret_cast<float4*>(ring + kStages * tile_bytes(matrix));
  const int lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  const int own_block = warp * kWarpBlocks + lane % 4;
  if (kBulk && threadIdx.x < kStages) filled[threadIdx.x].init(1), fence_shared_for_async();

  // The first pass has waited for the routing and the weights, so the second need wait only for the activations.
  warm_up(p, p.x), warm_up(pass, p.x), warm_up(next_pass, p.x);
  if (pass.is_gate_up) wait_for_earlier_kernels();
  { const FewPass& p = pass; STAMP(0); }
  groups.plan(p, kGroupSize);
  Tiles to_load(pass, groups), to_use = to_load;
  Cursor<kStages> load_at, use_at;
  const auto load_tile = [&] {
    if (to_load.left > 0 && !(pass.skip & 1)) {
      const int64_t row = to_load.take(p, pass, groups);
      const uint8_t* blocks = matrix.blocks + row * matrix.num_blocks * kBlockBytes;
      const uint8_t* scales = matrix.scales + row * matrix.num_blocks;
      const uint32_t stage = shared_address(ring) + load_at.slot * tile_bytes(matrix);
      if constexpr (kBulk) {
        if (lane == 0) {
          filled[load_at.slot].copy_bulk(stage + block_bytes(matrix), scales, scale_bytes(matrix));
          filled[load_at.slot].copy_bulk(stage, blocks, block_bytes(matrix));
          filled[load_at.slot].arrive();
        }
      } else {
#pragma unroll
        for (int i = 0, byte = 16 * threadIdx.x; i < 2 * kSteps; ++i, byte += 16 * blockDim.x) {
          if (byte < block_bytes(matrix)) copy_async(stage + byte, blocks + byte);
        }
        if (threadIdx.x < matrix.num_blocks) copy_async(stage + block_bytes(matrix) + 16 * threadIdx.x, scales + 16 * threadIdx.x);
      }
      if (threadIdx.x == blockDim.x - 32) prefetch_l2(static_cast<const char*>(matrix.bias) + row * size_in_bytes(matrix.bias_dtype));
      load_at.advance();
    }
    if (!kBulk) commit_copies();
  };
  const bool is_last_warp = 32 * (warp + 1) == blockDim.x, loads = !kBulk || is_last_warp;
  { const FewPass& p = pass; STAMP(1); }
#pragma unroll 1
  for (int i = 0; i < kStages - 1 && loads; ++i) load_tile();
  if (!pass.is_gate_up) wait_for_earlier_kernels();
  { const FewPass& p = pass; STAMP(2); }
  if (pass.skip & 1) for (int i = threadIdx.x; i < kStages * tile_bytes(matrix) / 4; i += blockDim.x) ((uint32_t*)ring)[i] = 0x77767574;
  Tiles upcoming(next_pass, groups);
  upcoming.left = pass.is_gate_up ? min(upcoming.left, pass.ahead) : 0;

#pragma unroll 1
  for (int tile = to_use.tile; to_use.left > 0; ++to_use.group, tile = 0) {
    const Group group = groups.find(to_use.group, p.num_experts, kGroupSize);
    const int end_tile = min(pass.num_tiles.value, tile + to_use.left);
    to_use.left -= end_tile - tile;
    Inputs<T> inputs;
    inputs.load(p, pass, group, own_block);
    const int octets_shift = group.count > 8, column = 8 * (warp & octets_shift) + lane % 4 * 2;
    Target targets[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!pass.is_gate_up && column + i < group.count) targets[i] = Target::of(p, group.first + column + i);
    }
    if (to_use.group == Tiles(pass, groups).group) { const FewPass& p = pass; STAMP(3); }

#pragma unroll 1
    while (tile < end_tile) {
      const int first_tile = tile, round_end = min(end_tile, tile + (pass.round_octets >> octets_shift));
      bool fit = true;
#pragma unroll 1
      for (float4* target = partial_sums + threadIdx.x; tile < round_end; ++tile, target += blockDim.x << octets_shift) {
        if constexpr (kBulk) {
          if (!(pass.skip & 1)) filled[use_at.slot].wait(use_at.lap);
        } else {
          wait_for_copies<kStages - 2>();
        }
        __syncthreads();
        const Weights<T> weights(matrix, ring + use_at.slot * tile_bytes(matrix), own_block);
        use_at.advance();
        if (is_last_warp && to_load.left == 0 && upcoming.left > 0) {  // memory would idle between the launches
          const Projection& next = next_pass.matrix;
          const int64_t row = upcoming.take(p, next_pass, groups);
          prefetch_l2_range(next.scales + row * next.num_blocks, scale_bytes(next));
          prefetch_l2_range(next.blocks + row * next.num_blocks * kBlockBytes, block_bytes(next));
        }
        if (loads) load_tile();

        fit &= weights.fit();
        float sums[kOctets][4] = {};
        const int blocks_left = pass.skip & 2 ? 0 : matrix.num_blocks - warp * kWarpBlocks;
        if (octets_shift == 0) {
          inputs.template multiply<1>(sums, weights, blocks_left);
        } else {
          inputs.template multiply<2>(sums, weights, blocks_left);
          target[blockDim.x] = reinterpret_cast<const float4&>(sums[1]);
        }
        target[0] = reinterpret_cast<const float4&>(sums[0]);
      }
      { const FewPass& p = pass; STAMP(4); }

      const int own_tile = first_tile + (warp >> octets_shift);
      if (!__syncthreads_and(fit)) [[unlikely]] {
        finish_tiles_exactly<T>(p, pass, group, first_tile * kTileRows, (round_end - first_tile) * kTileRows);
      } else if (own_tile < round_end && column < group.count) {
        finish_octet<T>(p, pass, group, own_tile * kTileRows + lane / 4 * 2, column,
                        partial_sums + warp * blockDim.x + lane, targets);
      }
    }
  }
  { const FewPass& p = pass; STAMP(5); }
}

int warps_for(const Projection& matrix) { return std::max(kOctets, ceil_div(matrix.num_blocks, kWarpBlocks)); }

template <int kStages, bool kBulk>
Status launch(const ExpertsParams& p, void* activations, float* terms, int room, Queue queue) {
  const auto sum_bytes = [](const Pass& pass) { return warps_for(pass.matrix) * 32 * int{sizeof(float4)}; };
  const auto prepare = [&](const Pass& pass) {
    const int num_warps = warps_for(pass.matrix), blocks_per_sm = kMaxWarps / num_warps;
    const char* s = std::getenv("STAMPS");
    return FewPass{pass, Divisor(blocks_per_sm * device_attribute<cudaDevAttrMultiProcessorCount>(queue.device)),
                   Divisor(pass.matrix.num_rows / kTileRows),
                   std::min({num_warps, tune("ROUND", 12), (room - kStages * tile_bytes(pass.matrix)) / sum_bytes(pass)}), tune("SKIP", 0), tune("AHEAD", 3),
                   s ? (unsigned long long*)std::atoll(s) + 132 * 8 * !pass.is_gate_up : nullptr};
  };
  const FewPass passes[] = {prepare({p.gate_up, true, p.x, activations}), prepare({p.down, false, activations, terms})};
  for (const FewPass& pass : passes) {
    const LaunchShape shape{static_cast<unsigned>(pass.grid.value), 32u * warps_for(pass.matrix),
                            kStages * tile_bytes(pass.matrix) + pass.round_octets * sum_bytes(pass)};
    PYOPS_TRY(visit_16_bit_type(p.dtype, [&]<typename T>(T) {
      return launch_kernel<few_tokens_kernel<T, kStages, kBulk>, kMostSharedBytes>(shape, queue, p, pass, passes[1]);
    }));
  }
  return cudaSuccess;
}

}  // namespace

bool fits_few_tokens(const Projection& matrix) { return warps_for(matrix) <= kMaxWarps; }

Status launch_few_tokens(const ExpertsParams& p, void* activations, float* terms, Queue queue) {
  switch (tune("RING", 0)) {
    case 0: return launch<6, true>(p, activations, terms, kMostSharedBytes, queue);
    case 1: return launch<4, true>(p, activations, terms, kMostSharedBytes, queue);
    case 2: return launch<6, false>(p, activations, terms, kMostSharedBytes, queue);
    default: return launch<4, false>(p, activations, terms, kMostSharedBytes, queue);
  }
}

}  // namespace pyops
