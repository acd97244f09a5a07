// The experts for many tokens each, with mma.sync.
//
// A block multiplies 128 rows of an expert by a group of up to 64 tokens, a panel at a time. Each of its four warps has
// two strips, which share every input that it loads.

#include "experts/panels.cuh"

namespace pyops {
namespace {

constexpr int kWarps = 4;
constexpr int kStripsPerWarp = 2;
constexpr int kTileStrips = kWarps * kStripsPerWarp;
constexpr int kOctets = 8;
constexpr int kGroupSize = 8 * kOctets;
constexpr int kStages = 3;

struct Stage {
  alignas(128) char inputs[kGroupSize * kPanelRowBytes];
  char weights[kTileStrips][kStripBytes];
};

template <typename T>
__global__ void __launch_bounds__(32 * kWarps, 3)
    many_tokens_kernel(const __grid_constant__ ExpertsParams p, const __grid_constant__ Pass pass,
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
  const int first_strip = num_tiles.remainder(blockIdx.x) * kTileStrips + warp * kStripsPerWarp;

  StripCopy copies[kStripsPerWarp];
  for (int i = 0; i < kStripsPerWarp; ++i) copies[i].aim(pass, group.expert, first_strip + i);
  const auto load = [&](int step) {
    Stage& stage = stages[step % kStages];
    if (step * kPanelBlocks < matrix.num_blocks) {
      const char* panel = static_cast<const char*>(pass.inputs) + chunk_offset(p, group.first, 0, 8 * step);
#pragma unroll
      for (int i = 0; i < kGroupSize * 8 / (32 * kWarps); ++i) {
        const int chunk = threadIdx.x + i * 32 * kWarps;
        if (chunk < 8 * group.count) cp_async(shared_address(stage.inputs) + 16 * chunk, panel + 16 * chunk);
      }
      for (int i = 0; i < kStripsPerWarp; ++i)
        copies[i].copy(pass, step * kPanelBlocks, shared_address(stage.weights[warp * kStripsPerWarp + i]));
    }
    cp_async_commit();
  };
  for (int step = 0; step < kStages - 1; ++step) load(step);

  if (!pass.is_gate_up && threadIdx.x < group.count) targets[threadIdx.x] = Target::of(p, group.first + threadIdx.x);
  const Strip<T> strips[] = {{pass, group, first_strip}, {pass, group, first_strip + 1}};
  const uint8_t* scales[kStripsPerWarp];
  bool fit[kStripsPerWarp];
#pragma unroll
  for (int i = 0; i < kStripsPerWarp; ++i) {  // this also brings the scales into L1
    const int row = min(strips[i].row(), matrix.num_rows - 2);
    scales[i] = matrix.scales + (int64_t{group.expert} * matrix.num_rows + row) * matrix.num_blocks;
    fit[i] = strips[i].exists(pass) && strips[i].fits(matrix, scales[i]);
  }

  float sums[kStripsPerWarp][kOctets][4] = {};
  for (int step = 0; step * kPanelBlocks < matrix.num_blocks; ++step) {
    uint32_t step_scales[kStripsPerWarp][4], words[kStripsPerWarp][4];
#pragma unroll
    for (int i = 0; i < 4 * kStripsPerWarp; ++i) {
      const int block = min(step * kPanelBlocks + i % 4 / 2, matrix.num_blocks - 1);
      step_scales[i / 4][i % 4] = scales[i / 4][i % 2 * matrix.num_blocks + block];
    }
    cp_async_wait<kStages - 2>();
    __syncthreads();
    load(step + kStages - 1);
    const Stage& stage = stages[step % kStages];
    for (int i = 0; i < kStripsPerWarp; ++i)
      ldmatrix_x4(words[i], shared_address(stage.weights[warp * kStripsPerWarp + i]) + 16 * lane);

#pragma unroll
    for (int block = 0; block < kPanelBlocks; ++block) {
      if (step * kPanelBlocks + block == matrix.num_blocks) break;
      uint32_t a[kStripsPerWarp][2][4];
#pragma unroll
      for (int i = 0; i < kStripsPerWarp; ++i) {
        Mxfp4<T>::decode(a[i], words[i][2 * block], words[i][2 * block + 1],
                         Mxfp4<T>::factor(step_scales[i][2 * block]), Mxfp4<T>::factor(step_scales[i][2 * block + 1]));
      }
      const uint32_t chunk =
          shared_address(stage.inputs) + lane % 8 * kPanelRowBytes + ((4 * block + lane / 8) ^ lane % 8) * 16;
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        if (octet == kOctets / 2 && group.count <= 8 * octet) break;
        uint32_t b[4];
        ldmatrix_x4(b, chunk + 8 * octet * kPanelRowBytes);
#pragma unroll
        for (int i = 0; i < 2 * kStripsPerWarp; ++i) {
          const int half = i / kStripsPerWarp, strip = i % kStripsPerWarp;
          mma<T>(sums[strip][octet], a[strip][half], b[2 * half], b[2 * half + 1]);
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kStripsPerWarp; ++i) {
    if (fit[i]) strips[i].finish(p, pass, sums[i], targets);
  }
#pragma unroll
  for (int i = 0; i < kStripsPerWarp; ++i) {
    if (!fit[i] && strips[i].exists(pass)) strips[i].finish_exactly(p, pass);
  }
}

}  // namespace

Status launch_many_tokens(const ExpertsParams& p, const Pass& pass, Stream stream) {
  const FastDivmod num_tiles(ceil_div(pass.matrix.num_rows, 16 * kTileStrips));
  const unsigned most_groups = p.num_experts + p.num_slots / kGroupSize;
  return visit_16_bit_type(p.dtype, [&]<typename T>(T) {
    return launch_kernel<many_tokens_kernel<T>>({most_groups * num_tiles.value, 32 * kWarps}, stream, p, pass,
                                                num_tiles);
  });
}

}  // namespace pyops
