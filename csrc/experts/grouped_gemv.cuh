// The grouped GEMV, for experts with a few tokens each, where the time is that of reading the weights.
// expert_kernels.cuh has the formula.
//
// A tile is 16 rows of one expert, for a group of up to 16 tokens: one contiguous run of memory. All the tiles are laid
// end to end, and each block streams an equal share through a pipeline. Its warps split K, so that each keeps its part
// of the group's inputs in registers. After a round of several tiles, each warp adds up all the warps' sums for one
// tile and one n8 tile of tokens.
#pragma once

#include "experts/expert_kernels.cuh"

namespace pyops::grouped_gemv {

constexpr int kTileRows = 16;
constexpr int kN8Tiles = 2;
constexpr int kGroupSize = 8 * kN8Tiles;
constexpr int kSteps = 2;  // a step is four blocks of each row: one for each lane of a quad
constexpr int kWarpBlocks = 4 * kSteps;
constexpr int kMaxWarps = kMaxGemvColumns / (kWarpBlocks * kBlockValues);

using GemvGroups = Groups<kGroupSize>;

// A tile in shared memory is its blocks, then its scales.
constexpr int block_bytes(const Projection& matrix) { return kTileRows * matrix.num_blocks * kBlockBytes; }
constexpr int scale_bytes(const Projection& matrix) { return kTileRows * matrix.num_blocks; }
constexpr int tile_bytes(const Projection& matrix) { return (block_bytes(matrix) + scale_bytes(matrix) + 127) & -128; }

struct GemvPass : Pass {
  FastDivmod grid;
  FastDivmod num_tiles;  // of a group
  int depth;             // tiles that it keeps in flight
  int round_n8_tiles;    // how many sums fit in shared memory
};

struct TileSource {
  const uint8_t* blocks;
  const uint8_t* scales;
};

// Walks a block's share of the tiles. Whole warps use it.
class TileScheduler {
 public:
  int left;
  int group;
  int tile;

  PYOPS_DEVICE TileScheduler(const ExpertsParams& p, const GemvPass& pass, const GemvGroups& groups) {
    const int total = groups.count() * pass.num_tiles.value;
    int ends[2];
    if (p.num_tokens <= 8) {
      for (int i = 0; i < 2; ++i) ends[i] = part_of(total, pass, blockIdx.x + i);
    } else {
      divide_by_time(ends, p, pass, groups);
    }
    const int first = min(max(ends[0], 0), total);
    group = pass.num_tiles.quotient(first), tile = pass.num_tiles.remainder(first);
    left = min(ends[1], total) - first;
  }

  PYOPS_DEVICE TileSource take(const ExpertsParams& p, const GemvPass& pass, const GemvGroups& groups) {
    if (expert_ < 0) expert_ = groups.find(group, p.num_experts).expert;
    const Projection& matrix = pass.matrix;
    const int64_t row = expert_ * matrix.num_rows + tile * kTileRows;
    if (--left, ++tile == pass.num_tiles.value) tile = 0, ++group, expert_ = -1;
    return {matrix.blocks + row * matrix.num_blocks * kBlockBytes, matrix.scales + row * matrix.num_blocks};
  }

 private:
  static PYOPS_DEVICE int part_of(int total, const GemvPass& pass, int blocks) {
    return blocks * pass.grid.quotient(total) + min(blocks, pass.grid.remainder(total));
  }

  // A tile with two n8 tiles of tokens is bound by arithmetic, and takes an eighth longer.
  static PYOPS_DEVICE void divide_by_time(int (&ends)[2], const ExpertsParams& p, const GemvPass& pass,
                                          const GemvGroups& groups) {
    constexpr int kNarrowTime = 8, kWideTime = 9;
    const int share = ceil_div(p.num_experts, 32), begin = threadIdx.x % 32 * share,
              end = min(begin + share, p.num_experts);
    const auto wide = [&](int expert) { return (groups.size_of(expert) + 7) / kGroupSize * pass.num_tiles.value; };
    const auto narrow = [&](int expert) { return (groups.size_of(expert) + 7) / 8 % 2 * pass.num_tiles.value; };
    int own = 0;
#pragma unroll 1
    for (int expert = begin; expert < end; ++expert) own += wide(expert) * kWideTime + narrow(expert) * kNarrowTime;
    const int running = warp_inclusive_sum(own), total = __shfl_sync(kAllLanes, running, 31);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int time = part_of(total, pass, blockIdx.x + i) - (running - own), tiles = 0;
#pragma unroll 1
      for (int expert = begin; expert < end; ++expert) {
        tiles += min(max(time, 0) / kWideTime, wide(expert)), time -= wide(expert) * kWideTime;
        tiles += min(max(time, 0) / kNarrowTime, narrow(expert)), time -= narrow(expert) * kNarrowTime;
      }
      ends[i] = __reduce_add_sync(kAllLanes, tiles);
    }
  }

  int expert_ = -1;
};

// The routing's order, with its start in shared memory: a load from L2 has to queue behind the whole pipeline's.
struct Order {
  int first_slots[32 * kMaxWarps];

  PYOPS_DEVICE int slot(const ExpertsParams& p, int position) const {
    return position < blockDim.x ? first_slots[position] : slot_at(p, position);
  }
};

// A thread's part of a tile.
struct Weights {
  uint4 blocks[kSteps][2];
  uint32_t scales[kSteps][2];

  // Which of a tile's blocks they are. A lane past the end of the rows repeats their last, and has zeros for inputs.
  struct Places {
    int indices[kSteps][2];

    PYOPS_DEVICE Places(const Projection& matrix, int first_block) {
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const int row = threadIdx.x % 32 / 4 * 2 + i % 2;
        const int index = row * matrix.num_blocks + min(first_block + i / 2 * 4, matrix.num_blocks - 1);
        indices[i / 2][i % 2] = __shfl_sync(kAllLanes, index, threadIdx.x % 32);  // or ptxas redoes it for each tile
      }
    }
  };

  PYOPS_DEVICE Weights(const Projection& matrix, uint32_t tile, const Places& places) {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int index = places.indices[i / 2][i % 2];
      blocks[i / 2][i % 2] = ld_shared_v4(tile + index * kBlockBytes);
      scales[i / 2][i % 2] = ld_shared_u8(tile + block_bytes(matrix) + index);
    }
  }
};

template <typename T>
PYOPS_DEVICE const T* input_row(const ExpertsParams& p, const Pass& pass, const Order& order, int position) {
  const int64_t row = pass.is_gate_up ? p.top_k.quotient(order.slot(p, position)) : position;
  return static_cast<const T*>(pass.inputs) + row * pass.matrix.num_blocks * kBlockValues;
}

template <typename T>
PYOPS_DEVICE T* activation_of(const Pass& pass, int position, int row) {
  return static_cast<T*>(pass.outputs) + int64_t{position} * (pass.matrix.num_rows / 2) + row / 2;
}

// A thread's part of a group's inputs: for a token of each n8 tile, the columns of its blocks.
template <typename T>
struct Inputs {
  uint32_t pairs[kN8Tiles][kSteps][4][4];

  PYOPS_DEVICE void load(const ExpertsParams& p, const Pass& pass, const Order& order, const Group& group,
                         int first_block) {
    const uint4* rows[kN8Tiles];
    uint4 vectors[kN8Tiles][kSteps][4];
    const int column = threadIdx.x % 32 / 4;
#pragma unroll
    for (int n8 = 0; n8 < kN8Tiles; ++n8) {
      const int position = group.first + min(8 * n8 + column, group.count - 1);
      rows[n8] = reinterpret_cast<const uint4*>(input_row<T>(p, pass, order, position)) + 4 * first_block;
    }
#pragma unroll
    for (int i = 0; i < kN8Tiles * kSteps * 4; ++i) {
      const int n8 = i / 4 / kSteps, step = i / 4 % kSteps, word = i % 4;
      const bool exists = 8 * n8 + column < group.count && first_block + 4 * step < pass.matrix.num_blocks;
      vectors[n8][step][word] = exists ? rows[n8][16 * step + word] : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kN8Tiles * kSteps * 16; ++i) {
      const int n8 = i / 16 / kSteps, step = i / 16 % kSteps, word = i / 4 % 4;
      pairs[n8][step][word][i % 4] = input_pair(vectors[n8][step][word], i % 4);
    }
  }

  template <int kUsedN8Tiles>
  PYOPS_DEVICE void multiply(float (&sums)[kN8Tiles][4], const Weights& weights, int blocks_left) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (4 * step >= blocks_left) break;
      const auto& words = reinterpret_cast<const uint32_t (&)[2][4]>(weights.blocks[step]);
      const uint32_t factors[] = {Mxfp4<T>::factor(weights.scales[step][0]), Mxfp4<T>::factor(weights.scales[step][1])};
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        uint32_t a[2][4];
        Mxfp4<T>::decode(a, words[0][word], words[1][word], factors[0], factors[1]);
#pragma unroll
        for (int i = 0; i < 2 * kUsedN8Tiles; ++i) {
          const int half = i / kUsedN8Tiles, n8 = i % kUsedN8Tiles;
          mma<T>(sums[n8], a[half], pairs[n8][step][word][2 * half], pairs[n8][step][word][2 * half + 1]);
        }
      }
    }
  }
};

// Adds up the warps' sums for an n8 tile of tokens, and finishes this thread's two rows of them.
template <typename T>
PYOPS_DEVICE void finish_n8_tile(const ExpertsParams& p, const Pass& pass, const Order& order, const Group& group,
                                 int row, int column, const float4* sums, const BiasPair& biases,
                                 const Target (&targets)[2], uint32_t odd) {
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
    const int position = group.first + column + i;
    if (odd != 0) [[unlikely]] {
      const T* inputs = input_row<T>(p, pass, order, position);
      finish_odd_rows(
          p, pass, group.expert, row, position, {first, second}, odd, [&](int k) { return inputs[k]; },
          activation_of<T>(pass, position, row));
    } else if (pass.is_gate_up) {
      *activation_of<T>(pass, position, row) = swiglu(p, first, second);
    } else {
      store_terms(pass, targets[i].slot, row, first * targets[i].weight, second * targets[i].weight);
    }
  }
}

// A `Loader` fills the pipeline, of Loader::kStages tiles. Every warp makes every call: fill(n) starts copies until
// up to n tiles are unread, wait() gives the oldest, and release() says that the warp has read it.
template <typename T, typename Loader>
__global__ void __launch_bounds__(32 * kMaxWarps, 1)
    grouped_gemv_kernel(const __grid_constant__ ExpertsParams p, const __grid_constant__ GemvPass pass,
                        const __grid_constant__ GemvPass next_pass) {
  __shared__ GemvGroups groups;
  __shared__ Order order;
  extern __shared__ __align__(128) uint8_t stages[];
  const Projection& matrix = pass.matrix;
  // By the warp that will add them up, then by the thread that made them.
  float4* partial_sums = reinterpret_cast<float4*>(stages + Loader::kStages * tile_bytes(matrix));
  const int lane = threadIdx.x % 32, warp = warp_id();
  const int own_block = warp * kWarpBlocks + lane % 4;
  const Weights::Places places(matrix, own_block);
  Loader::prepare();

  // The first pass has waited for the routing and the weights, so the second reads them early: see load_early().
  warm_up(p, p.x), warm_up(pass, p.x), warm_up(next_pass, p.x);
  if (pass.is_gate_up) pdl_wait(), pdl_trigger();
  const int slot = threadIdx.x < p.num_slots ? load_early(p.order + threadIdx.x) : 0;
  groups.plan(p);
  TileScheduler tiles(p, pass, groups);
  Loader loader(p, pass, next_pass, groups, tiles, shared_address(stages));
  loader.fill(pass.is_gate_up ? 1 : pass.depth);  // few enough not to hold up the inputs
  order.first_slots[threadIdx.x] = min(static_cast<uint32_t>(slot), p.num_slots - 1);
  __syncthreads();
  if (!pass.is_gate_up) pdl_wait(), pdl_trigger();

#pragma unroll 1
  for (int tile = tiles.tile; tiles.left > 0; ++tiles.group, tile = 0) {
    const Group group = groups.find(tiles.group, p.num_experts);
    const int end_tile = min(pass.num_tiles.value, tile + tiles.left);
    tiles.left -= end_tile - tile;
    const int n8_shift = group.count > 8, column = 8 * (warp & n8_shift) + lane % 4 * 2;
    Target targets[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (pass.is_gate_up || column + i >= group.count) continue;
      targets[i].slot = order.slot(p, group.first + column + i), targets[i].weight = p.weights[targets[i].slot];
    }
    Inputs<T> inputs;
    inputs.load(p, pass, order, group, own_block);
    loader.fill(pass.depth);

#pragma unroll 1
    while (tile < end_tile) {
      const int round_end = min(end_tile, tile + (pass.round_n8_tiles >> n8_shift));
      const int own_tile = tile + (warp >> n8_shift), own_row = own_tile * kTileRows + lane / 4 * 2;
      const bool finishes = own_tile < round_end && column < group.count;
      BiasPair biases{};
      if (finishes) biases.load(matrix, group.expert * matrix.num_rows + own_row);
      bool saw_odd = false;
      float4* target = partial_sums + threadIdx.x;
      const auto multiply_round = [&]<int kUsedN8Tiles>() __attribute__((always_inline)) {
#pragma unroll 1
        for (; tile < round_end; ++tile, target += kUsedN8Tiles * blockDim.x) {
          Weights weights(matrix, loader.wait(), places);
          loader.release();
          saw_odd |= Mxfp4<T>::drop_odd(weights.scales, weights.blocks);
          float sums[kN8Tiles][4] = {};
          inputs.template multiply<kUsedN8Tiles>(sums, weights, matrix.num_blocks - warp * kWarpBlocks);
          loader.fill(pass.depth);
#pragma unroll
          for (int i = 0; i < kUsedN8Tiles; ++i) target[i * blockDim.x] = reinterpret_cast<const float4&>(sums[i]);
        }
      };
      n8_shift == 0 ? multiply_round.template operator()<1>() : multiply_round.template operator()<2>();

      uint32_t odd = 0;
      if (__syncthreads_or(saw_odd) && own_tile < round_end) [[unlikely]] {
        const int64_t row = group.expert * matrix.num_rows + own_row;
        odd = find_odd_blocks<T>(matrix, row, matrix.scales + row * matrix.num_blocks);
      }
      if (finishes) {
        finish_n8_tile<T>(p, pass, order, group, own_row, column, partial_sums + warp * blockDim.x + lane, biases,
                          targets, odd);
      }
      __syncthreads();
    }
  }
}

constexpr int warps_for(const Projection& matrix) {
  return std::max(kN8Tiles, ceil_div(matrix.num_blocks, kWarpBlocks));
}

// A block may have kRoom bytes of shared memory.
template <typename Loader, int kRoom>
Status launch(const ExpertsParams& p, const Pass& gate_up, const Pass& down, Stream stream) {
  constexpr int kDynamicRoom = kRoom - sizeof(GemvGroups) - sizeof(Order) - 256;
  constexpr auto sum_bytes = [](const Projection& matrix) { return warps_for(matrix) * 32 * int{sizeof(float4)}; };
  constexpr Projection kWidest{.num_blocks = kMaxWarps * kWarpBlocks};
  static_assert(Loader::kStages * tile_bytes(kWidest) + kN8Tiles * sum_bytes(kWidest) <= kDynamicRoom);

  // More in flight keep memory busier, but hold up the inputs, and that weighs more in a short run.
  const int depth = p.num_slots <= 8 ? 3 : Loader::kStages;
  const auto prepare = [&](const Pass& pass) {
    const Projection& matrix = pass.matrix;
    const int num_warps = warps_for(matrix), blocks_per_sm = kMaxWarps / num_warps;
    return GemvPass{pass, FastDivmod(blocks_per_sm * device_attribute<cudaDevAttrMultiProcessorCount>(stream.device)),
                    FastDivmod(matrix.num_rows / kTileRows), depth,
                    std::min(num_warps, (kDynamicRoom - Loader::kStages * tile_bytes(matrix)) / sum_bytes(matrix))};
  };
  const GemvPass passes[] = {prepare(gate_up), prepare(down)};
  for (const GemvPass& pass : passes) {
    const LaunchShape shape{static_cast<unsigned>(pass.grid.value), 32u * warps_for(pass.matrix),
                            Loader::kStages * tile_bytes(pass.matrix) + pass.round_n8_tiles * sum_bytes(pass.matrix)};
    PYOPS_TRY(visit_16_bit_type(p.dtype, [&]<typename T>(T) {
      return launch_kernel<grouped_gemv_kernel<T, Loader>, kDynamicRoom>(shape, stream, p, pass, passes[1]);
    }));
  }
  return cudaSuccess;
}

}  // namespace pyops::grouped_gemv
