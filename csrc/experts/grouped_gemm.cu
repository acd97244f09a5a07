// The grouped GEMM with mma.sync, for experts with many tokens each. expert_kernels.cuh has the formula.
//
// A block multiplies 128 rows of an expert by a group of up to 64 tokens, 64 columns a step, through a cp.async
// pipeline. Each of its four warps owns two m16 tiles, which share every n8 tile of inputs that it loads.

#include "experts/grouped_gemm.cuh"

namespace pyops {
namespace {

constexpr int kWarps = 4;
constexpr int kWarpM16Tiles = 2;
constexpr int kM16Tiles = kWarps * kWarpM16Tiles;
constexpr int kN8Tiles = 8;
constexpr int kGroupSize = 8 * kN8Tiles;
constexpr int kStages = 3;
constexpr int kM16TileBytes = 16 * kAtomBlocks * kBlockBytes;  // of a step

struct Stage {
  alignas(128) char inputs[kGroupSize * kAtomRowBytes];
  char weights[kM16Tiles][kM16TileBytes];
};

// A warp copies a tile's step with one instruction. It lands as four matrices, by block and then by row of the pair.
struct WeightTileCopy {
  const uint8_t* source;

  static PYOPS_DEVICE int block() { return threadIdx.x % 2; }
  static PYOPS_DEVICE int destination() {
    return (block() * 2 + threadIdx.x % 32 / 16) * 128 + threadIdx.x % 16 / 2 * 16;
  }

  // Rows past the matrix repeat its last.
  PYOPS_DEVICE void init(const Pass& pass, int expert, int m16) {
    const Projection& matrix = pass.matrix;
    const int row = min(m16_row(pass, m16, threadIdx.x % 16 / 2) + int(threadIdx.x % 32 / 16), matrix.num_rows - 1);
    source = matrix.blocks + ((int64_t{expert} * matrix.num_rows + row) * matrix.num_blocks + block()) * kBlockBytes;
  }

  PYOPS_DEVICE void copy(const Pass& pass, int first_block, uint32_t address) const {
    if (first_block + block() >= pass.matrix.num_blocks) return;
    cp_async_l2_256b(address + destination(), source + first_block * kBlockBytes);
  }
};

template <typename T>
__global__ void __launch_bounds__(32 * kWarps, 3)
    grouped_gemm_kernel(const __grid_constant__ ExpertsParams p, const __grid_constant__ Pass pass,
                        FastDivmod num_tiles) {
  __shared__ Stage stages[kStages];
  __shared__ Groups<kGroupSize> groups;
  __shared__ Target targets[kGroupSize];
  const Projection& matrix = pass.matrix;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  pdl_wait(), pdl_trigger();
  groups.plan(p);
  if (num_tiles.quotient(blockIdx.x) >= groups.count()) return;
  const Group group = groups.find(num_tiles.quotient(blockIdx.x), p.num_experts);
  const int first_m16 = num_tiles.remainder(blockIdx.x) * kM16Tiles + warp * kWarpM16Tiles;

  WeightTileCopy copies[kWarpM16Tiles];
  for (int i = 0; i < kWarpM16Tiles; ++i) copies[i].init(pass, group.expert, first_m16 + i);
  const auto load = [&](int step) {
    Stage& stage = stages[step % kStages];
    if (step * kAtomBlocks < matrix.num_blocks) {
      const char* atom = static_cast<const char*>(pass.inputs) + chunk_offset(p, group.first, 0, 8 * step);
#pragma unroll
      for (int i = 0; i < kGroupSize * 8 / (32 * kWarps); ++i) {
        const int chunk = threadIdx.x + i * 32 * kWarps;
        if (chunk < 8 * group.count) cp_async(shared_address(stage.inputs) + 16 * chunk, atom + 16 * chunk);
      }
      for (int i = 0; i < kWarpM16Tiles; ++i)
        copies[i].copy(pass, step * kAtomBlocks, shared_address(stage.weights[warp * kWarpM16Tiles + i]));
    }
    cp_async_commit();
  };
  for (int step = 0; step < kStages - 1; ++step) load(step);

  if (!pass.is_gate_up && threadIdx.x < group.count) targets[threadIdx.x] = Target::of(p, group.first + threadIdx.x);
  WeightTile<T> m16_tiles[] = {{pass, group.expert, first_m16}, {pass, group.expert, first_m16 + 1}};
  const uint8_t* scales[kWarpM16Tiles];
  bool in_range = true;
#pragma unroll
  for (int i = 0; i < kWarpM16Tiles; ++i) {  // this also brings the scales into L1
    const int row = min(m16_tiles[i].row(), matrix.num_rows - 2);
    scales[i] = matrix.scales + (int64_t{group.expert} * matrix.num_rows + row) * matrix.num_blocks;
    if (m16_tiles[i].exists(pass)) in_range &= m16_tiles[i].scan(matrix, group.expert, scales[i]);
  }

  float sums[kWarpM16Tiles][kN8Tiles][4] = {};
  for (int step = 0; step * kAtomBlocks < matrix.num_blocks; ++step) {
    uint32_t step_scales[kWarpM16Tiles][4], words[kWarpM16Tiles][4];
#pragma unroll
    for (int i = 0; i < 4 * kWarpM16Tiles; ++i) {
      const int block = min(step * kAtomBlocks + i % 4 / 2, matrix.num_blocks - 1);
      step_scales[i / 4][i % 4] = scales[i / 4][i % 2 * matrix.num_blocks + block];
    }
    if (!in_range) [[unlikely]] {
      for (auto& four : step_scales)
        for (uint32_t& scale : four) scale = Mxfp4<T>::kept(scale);
    }
    cp_async_wait<kStages - 2>();
    __syncthreads();
    load(step + kStages - 1);
    const Stage& stage = stages[step % kStages];
    for (int i = 0; i < kWarpM16Tiles; ++i)
      ldmatrix_x4(words[i], shared_address(stage.weights[warp * kWarpM16Tiles + i]) + 16 * lane);

#pragma unroll
    for (int block = 0; block < kAtomBlocks; ++block) {
      if (step * kAtomBlocks + block == matrix.num_blocks) break;
      uint32_t a[kWarpM16Tiles][2][4];
#pragma unroll
      for (int i = 0; i < kWarpM16Tiles; ++i) {
        Mxfp4<T>::decode(a[i], words[i][2 * block], words[i][2 * block + 1],
                         Mxfp4<T>::factor(step_scales[i][2 * block]), Mxfp4<T>::factor(step_scales[i][2 * block + 1]));
      }
      const uint32_t chunk = chunk_address(shared_address(stage.inputs), lane % 8, 4 * block + lane / 8);
#pragma unroll
      for (int n8 = 0; n8 < kN8Tiles; ++n8) {
        if (n8 == kN8Tiles / 2 && group.count <= 8 * n8) break;
        uint32_t b[4];
        ldmatrix_x4(b, chunk + 8 * n8 * kAtomRowBytes);
#pragma unroll
        for (int i = 0; i < 2 * kWarpM16Tiles; ++i) {
          const int half = i / kWarpM16Tiles, m16 = i % kWarpM16Tiles;
          mma<T>(sums[m16][n8], a[m16][half], b[2 * half], b[2 * half + 1]);
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kWarpM16Tiles; ++i) {
    if (m16_tiles[i].exists(pass) && !m16_tiles[i].has_odd_blocks())
      m16_tiles[i].finish(p, pass, group, sums[i], targets);
  }
#pragma unroll
  for (int i = 0; i < kWarpM16Tiles; ++i) {
    if (!m16_tiles[i].has_odd_blocks()) continue;
    float odd_sums[kN8Tiles][4];
    copy_sums(odd_sums, sums[i]), m16_tiles[i].finish_odd(p, pass, group, odd_sums);
  }
}

}  // namespace

Status launch_grouped_gemm(const ExpertsParams& p, const Pass& pass, Stream stream) {
  const FastDivmod num_tiles(ceil_div(pass.matrix.num_rows, 16 * kM16Tiles));
  const unsigned most_groups = p.num_experts + p.num_slots / kGroupSize;
  return visit_16_bit_type(p.dtype, [&]<typename T>(T) {
    return launch_kernel<grouped_gemm_kernel<T>>({most_groups * num_tiles.value, 32 * kWarps}, stream, p, pass,
                                                 num_tiles);
  });
}

}  // namespace pyops
