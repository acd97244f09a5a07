// The grouped GEMM with wgmma, for experts with many tokens each. expert_kernels.cuh has the formula.
//
// It is persistent: one block stays on each SM. A tile is 192 rows of an expert by a group of up to 192 tokens. Three
// consumer warpgroups own an m64 tile each, which they decode into wgmma's register operand. Tokens lie along N, so a
// small group takes a narrow instruction and wastes no products. A producer warpgroup fills two pipelines: one of
// tiles, with their scales and targets, and one of steps, with 64 columns of inputs and of weights.

#include "common/pipeline.cuh"
#include "experts/grouped_gemm.cuh"
#include "ptx/wgmma.cuh"

namespace pyops {
namespace {

constexpr int kM64Tiles = 3;
constexpr int kTileRows = kM64Tiles * 64;
constexpr int kM16Tiles = kTileRows / 16;
constexpr int kConsumerThreads = kM64Tiles * kWarpgroupThreads;
constexpr int kGroupSize = 192;
constexpr int kStages = 6;

// A stage is the weights' m16 tiles, then the inputs.
constexpr int kWeightBytes = kM16Tiles * kM16TileBytes;
constexpr int kStageBytes = kWeightBytes + kGroupSize * kAtomRowBytes;

struct Tile {
  Group group;
  int first_m16;
  Target targets[kGroupSize];
};

// In shared memory, after the stages. The two tiles' scales follow it.
struct alignas(16) Shared {
  Tile tiles[2];
  Groups<kGroupSize> groups;
  TmaPipeline<2> tile_pipeline;
  Pipeline<kStages> step_pipeline;
};

struct HopperPass : Pass {
  FastDivmod num_tiles;  // of a group
  int num_stages;
};

constexpr int scale_bytes(const Projection& matrix) { return kTileRows * matrix.num_blocks; }

constexpr int stages_that_fit(const Projection& matrix) {
  return std::min<int>(kStages, (kHopperSharedBytes - int{sizeof(Shared)} - 2 * scale_bytes(matrix)) / kStageBytes);
}

static_assert(stages_that_fit({.num_blocks = kMaxHopperGemmColumns / kBlockValues}) == 3);

PYOPS_DEVICE uint8_t* scales_of(const Pass& pass, Shared& shared, int stage) {
  return reinterpret_cast<uint8_t*>(&shared + 1) + stage * scale_bytes(pass.matrix);
}

PYOPS_DEVICE void produce(const ExpertsParams& p, const HopperPass& pass, uint32_t stages, Shared& shared) {
  const Projection& matrix = pass.matrix;
  const int thread = threadIdx.x - kConsumerThreads, warp = thread / 32;
  PipelineState<2> tile_state;
  PipelineState<kStages> step_state;
  for (int index = blockIdx.x; index < shared.groups.count() * pass.num_tiles.value; index += gridDim.x) {
    const Group group = shared.groups.find(pass.num_tiles.quotient(index), p.num_experts);
    const int first_m16 = pass.num_tiles.remainder(index) * kM16Tiles;

    shared.tile_pipeline.producer_acquire(tile_state);
    Tile& tile = shared.tiles[tile_state.stage];
    if (thread == 0) {
      tile.group = group, tile.first_m16 = first_m16;
      const int64_t row = int64_t{group.expert} * matrix.num_rows + 16 * first_m16;
      const int num_rows = min(kTileRows, matrix.num_rows - 16 * first_m16);
      shared.tile_pipeline.tma_load_1d(tile_state, shared_address(scales_of(pass, shared, tile_state.stage)),
                                       matrix.scales + row * matrix.num_blocks, num_rows * matrix.num_blocks);
    }
    if (!pass.is_gate_up) {
      for (int place = thread; place < group.count; place += kWarpgroupThreads)
        tile.targets[place] = Target::of(p, group.first + place);
    }
    shared.tile_pipeline.producer_commit(tile_state);
    tile_state.advance();

    WeightTileCopy copies[kM64Tiles];
    for (int m64 = 0; m64 < kM64Tiles; ++m64) copies[m64].init(pass, group.expert, first_m16 + 4 * m64 + warp);
    const char* atom = static_cast<const char*>(pass.inputs) + chunk_offset(p, group.first, 0, 0);
#pragma unroll 1
    for (int block = 0; block < matrix.num_blocks; block += kAtomBlocks) {
      const uint32_t stage = stages + step_state.stage * kStageBytes;
      shared.step_pipeline.producer_acquire(step_state);
      if (thread == 0)
        shared.step_pipeline.tma_load_1d_for_wgmma(step_state, stage + kWeightBytes, atom, group.count * kAtomRowBytes);
      for (int m64 = 0; m64 < kM64Tiles; ++m64) copies[m64].copy(pass, block, stage + (4 * m64 + warp) * kM16TileBytes);
      shared.step_pipeline.producer_commit_cp_async(step_state);
      step_state.advance(pass.num_stages);
      atom += int64_t{p.num_slots} * kAtomRowBytes;
    }
  }
  cp_async_commit();
  cp_async_wait<0>();
}

// One step's products for kN tokens. Each block is decoded while the one before it is multiplied; between steps, the
// other warpgroups keep the tensor cores busy.
template <typename T, int kN, int kBlocks>
PYOPS_DEVICE void multiply_step(float (&sums)[kN / 8][4], const HopperPass& pass, const uint8_t* scales,
                                uint32_t stages, Pipeline<kStages>& pipeline, PipelineState<kStages>& state) {
  uint32_t factors[2 * kBlocks], words[4], a[kBlocks][2][4];
#pragma unroll
  for (int i = 0; i < 2 * kBlocks; ++i) factors[i] = Mxfp4<T>::factor(scales[i % 2 * pass.matrix.num_blocks + i / 2]);
  pipeline.consumer_wait(state);
  const uint32_t stage = stages + state.stage * kStageBytes;
  ldmatrix_x4(words, stage + 16 * threadIdx.x);
  const GmmaDesc inputs = GmmaDesc::at(stage + kWeightBytes);
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    Mxfp4<T>::decode(a[block], words[2 * block], words[2 * block + 1], factors[2 * block], factors[2 * block + 1]);
    fence_operand(a[block]);
    wgmma_fence();
    wgmma<T, kN, true, false>(sums, a[block][0], inputs + 64 * block);
    wgmma<T, kN, true, false>(sums, a[block][1], inputs + (64 * block + 32));
  }
  wgmma_commit();
  wgmma_wait<0>();
  fence_operand(sums);
  pipeline.consumer_release(state);
  state.advance(pass.num_stages);
}

// Calls `body` with the narrowest instruction that holds `count` tokens.
template <int kN = 16, typename Body>
PYOPS_DEVICE void with_width(int count, Body body) {
  if constexpr (kN < kGroupSize) {
    if (count > kN) return with_width<kN + 16>(count, body);
  }
  body(std::integral_constant<int, kN>());
}

template <typename T>
PYOPS_DEVICE void consume(const ExpertsParams& p, const HopperPass& pass, uint32_t stages, Shared& shared) {
  PipelineState<2> tile_state;
  PipelineState<kStages> step_state;
  for (int index = blockIdx.x; index < shared.groups.count() * pass.num_tiles.value; index += gridDim.x) {
    shared.tile_pipeline.consumer_wait(tile_state);
    const Tile& tile = shared.tiles[tile_state.stage];
    const WeightTile<T> m16(pass, tile.group, tile.first_m16 + threadIdx.x / 32);
    const uint8_t* scales =
        scales_of(pass, shared, tile_state.stage) + (m16.row() - 16 * tile.first_m16) * pass.matrix.num_blocks;

    const bool fits = m16.exists(pass) && m16.fits(pass.matrix, scales);
    const int count = __shfl_sync(kAllLanes, tile.group.count, 0);  // known now to be the same in every lane
    with_width(count, [&](auto width) __attribute__((always_inline)) {
      float sums[width / 8][4] = {};
      int block = 0;
#pragma unroll 1
      for (; block + kAtomBlocks <= pass.matrix.num_blocks; block += kAtomBlocks)
        multiply_step<T, width, kAtomBlocks>(sums, pass, scales + block, stages, shared.step_pipeline, step_state);
      if (block < pass.matrix.num_blocks)
        multiply_step<T, width, 1>(sums, pass, scales + block, stages, shared.step_pipeline, step_state);
      if (fits) m16.finish(p, pass, sums, tile.targets);
    });
    if (!fits && m16.exists(pass)) m16.finish_exactly(p, pass);
    shared.tile_pipeline.consumer_release(tile_state);
    tile_state.advance();
  }
}

template <typename T>
__global__ void __launch_bounds__(kConsumerThreads + kWarpgroupThreads, 1)
    grouped_gemm_hopper_kernel(const __grid_constant__ ExpertsParams p, const __grid_constant__ HopperPass pass) {
  extern __shared__ __align__(1024) char memory[];
  const uint32_t stages = shared_address(memory);
  Shared& shared = *reinterpret_cast<Shared*>(memory + pass.num_stages * kStageBytes);
  if (threadIdx.x == 0) {
    shared.tile_pipeline.init(kWarpgroupThreads, kConsumerThreads);
    shared.step_pipeline.init(kWarpgroupThreads, kConsumerThreads);
  }
  shared.groups.plan(p);  // Early: the gather, or the first pass, comes before this and has waited for the routing.
  pdl_wait(), pdl_trigger();

  if (threadIdx.x >= kConsumerThreads) {
    setmaxnreg_dec<56>();
    produce(p, pass, stages, shared);
  } else {
    setmaxnreg_inc<152>();
    consume<T>(p, pass, stages, shared);
  }
}

}  // namespace

Status launch_grouped_gemm_hopper(const ExpertsParams& p, const Pass& pass, Stream stream) {
  const HopperPass planned{pass, FastDivmod(ceil_div(pass.matrix.num_rows, kTileRows)), stages_that_fit(pass.matrix)};
  const LaunchShape shape{static_cast<unsigned>(device_attribute<cudaDevAttrMultiProcessorCount>(stream.device)),
                          kConsumerThreads + kWarpgroupThreads, kHopperSharedBytes};
  return visit_16_bit_type(p.dtype, [&]<typename T>(T) {
    return launch_kernel<grouped_gemm_hopper_kernel<T>, kHopperSharedBytes>(shape, stream, p, planned);
  });
}

}  // namespace pyops
