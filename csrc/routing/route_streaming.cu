// The router (see route.cu) for many tokens, with mma.sync: experts lie along M, and tokens along N.
//
// A block owns a tile of the logits, whose tokens pass through a cp.async pipeline. A warp owns 32 of its experts and
// every so many steps of K, and reads those weights straight into registers. The taller the tile, the fewer times the
// weights are read from L2, and that bounds the speed as much as reading the tokens does.

#include "routing/route_tile.cuh"

namespace pyops {
namespace {

constexpr int kWarps = kStreamingTile.experts / kWarpExperts;
constexpr int kTileTokens = kStreamingTile.tokens;
constexpr int kM16Tiles = kWarpExperts / 16;
constexpr int kN8Tiles = kTileTokens / 8;
constexpr int kDepth = 3;  // steps of weights that a warp loads at once
constexpr int kStageSteps = 8;
constexpr int kPitch = kStageSteps * kStepBytes;
constexpr int kStageBytes = kTileTokens * kPitch;
constexpr int kStages = 3;
constexpr int kSharedBytes = kStages * kStageBytes;

static_assert(kPitch == 32 * 16);  // a warp copies a row
static_assert(sizeof(float) * kWarps * kTileTokens * (kWarpExperts + 4) <= kSharedBytes);
static_assert(kSharedBytes <= kPortableSharedBytes);

// Adds the bias and `parts`, which is [kWarpsK, kTileTokens, pitch] in shared memory.
template <int kWarpsK>
PYOPS_DEVICE void add_parts(const TileOfLogits& tile, float* parts, int pitch) {
  constexpr int kBatch = kWarpsK <= 2 ? 8 : 4;
  const int expert = tile.own_expert(), step = blockDim.x >> tile.tiling.experts_shift;
#pragma unroll 1
  for (int first = threadIdx.x >> tile.tiling.experts_shift; first < tile.count && expert < tile.num_experts;
       first += kBatch * step) {
    float sums[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch * kWarpsK; ++i) {
      if (const int token = first + i % kBatch * step; token < tile.count)
        sums[i % kBatch] += parts[(i / kBatch * kTileTokens + token) * pitch + expert];
    }
#pragma unroll
    for (int i = 0, token = first; i < kBatch; ++i, token += step) {
      if (token < tile.count) tile.logits(parts)[token * tile.logits_pitch(pitch) + expert] = sums[i] + tile.bias();
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(32 * kWarps, 1)
    route_streaming_kernel(const __grid_constant__ RouteParams p, const __grid_constant__ Tiling tiling) {
  extern __shared__ __align__(128) char memory[];
  TileOfLogits tile{p, tiling};
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, num_steps = static_cast<int>(p.hidden) / kStepColumns;
  const int warps_m_shift = tiling.experts_shift - std::countr_zero(unsigned{kWarpExperts});
  const int warp_m = warp & ((1 << warps_m_shift) - 1), warp_k = warp >> warps_m_shift;
  const int warps_k = kWarps >> warps_m_shift;

  const uint4* weight_rows[2 * kM16Tiles];
#pragma unroll
  for (int i = 0; i < 2 * kM16Tiles; ++i)
    weight_rows[i] = tile.weight_row(min(warp_m * kWarpExperts + 8 * i + lane / 4, tile.num_experts - 1)) + lane % 4;
  uint4 weights[kDepth][2 * kM16Tiles] = {};
  const auto load_weights = [&](int first) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int step = first + i * warps_k + warp_k;
#pragma unroll
      for (int j = 0; j < 2 * kM16Tiles; ++j) {
        if (step < num_steps) weights[i][j] = ld_global_no_allocate(weight_rows[j] + 4 * step);
      }
    }
  };

  const int byte = lane * 16, row_bytes = 2 * static_cast<int>(p.hidden);
  const int64_t row_stride = 2 * p.x.row_stride;
  const char* first_row = static_cast<const char*>(p.x.data) + (tile.first_token + warp) * row_stride;
  const auto stage_address = [&](int stage) { return shared_address(memory) + stage % kStages * kStageBytes; };
  const auto load_tokens = [&](int stage) {
    const uint32_t target = stage_address(stage) + warp * kPitch + swizzled(warp, byte);
#pragma unroll
    for (int row = 0; row < kTileTokens; row += kWarps) {
      if (warp + row < tile.count && stage * kPitch + byte < row_bytes)
        cp_async(target + row * kPitch, first_row + row * row_stride + stage * kPitch + byte);
    }
    cp_async_commit();
  };

  tile.prefetch_weights();
  pdl_wait(), pdl_trigger();
  load_weights(0);
  tile.load_bias();
  for (int stage = 0; stage < kStages - 1; ++stage) load_tokens(stage);

  // The products. The block takes `warps_k` steps at a time, which lie in one stage.
  float sums[kN8Tiles][kM16Tiles][4] = {};
  const auto row_of = [&](int n8) { return min(8 * n8 + lane / 4, tile.count - 1); };
  int offsets[kN8Tiles];
#pragma unroll
  for (int n8 = 0; n8 < kN8Tiles; ++n8) offsets[n8] = row_of(n8) * kPitch + lane % 4 * 16;
#pragma unroll 1
  for (int first = 0; first < num_steps;) {
    uint32_t a[kDepth][kM16Tiles][2][4];
#pragma unroll
    for (int i = 0; i < kDepth * kM16Tiles; ++i) {
      const int depth = i / kM16Tiles, m16 = i % kM16Tiles;
      as_operands(a[depth][m16], weights[depth][2 * m16], weights[depth][2 * m16 + 1]);
    }
    load_weights(first + kDepth * warps_k);
#pragma unroll
    for (int i = 0; i < kDepth; ++i, first += warps_k) {
      if (first >= num_steps) break;
      const int stage = first / kStageSteps, step = first + warp_k;
      if (first % kStageSteps == 0) {
        cp_async_wait<kStages - 2>();
        __syncthreads();
        load_tokens(stage + kStages - 1);
      }
      const uint32_t rows = stage_address(stage) - stage * kPitch;  // where the first row would begin, if it were whole
      if (step >= num_steps) continue;
      uint4 b[kN8Tiles];
#pragma unroll
      for (int n8 = 0; n8 < kN8Tiles; ++n8)
        b[n8] = ld_shared_v4(rows + offsets[n8] + swizzled(row_of(n8), step * kStepBytes));
#pragma unroll
      for (int j = 0; j < kN8Tiles * kM16Tiles; ++j)
        mma<T>(sums[j / kM16Tiles][j % kM16Tiles], a[i][j % kM16Tiles][0], b[j / kM16Tiles].x, b[j / kM16Tiles].y);
#pragma unroll
      for (int j = 0; j < kN8Tiles * kM16Tiles; ++j)
        mma<T>(sums[j / kM16Tiles][j % kM16Tiles], a[i][j % kM16Tiles][1], b[j / kM16Tiles].z, b[j / kM16Tiles].w);
    }
  }

  // The warps' parts of the sums take the place of the stages.
  float* parts = reinterpret_cast<float*>(memory);
  const int pitch = (kWarpExperts << warps_m_shift) + 4;
  __syncthreads();
  float* own = parts + (warp_k * kTileTokens + lane % 4 * 2) * pitch + warp_m * kWarpExperts + lane / 4;
#pragma unroll
  for (int i = 0; i < 4 * kN8Tiles * kM16Tiles; ++i) {
    const int n8 = i / 4 / kM16Tiles, m16 = i / 4 % kM16Tiles;
    own[(8 * n8 + i % 2) * pitch + 16 * m16 + i % 4 / 2 * 8] = sums[n8][m16][i % 4];
  }
  __syncthreads();
  warps_k == 1   ? add_parts<1>(tile, parts, pitch)
  : warps_k == 2 ? add_parts<2>(tile, parts, pitch)
  : warps_k == 4 ? add_parts<4>(tile, parts, pitch)
                 : add_parts<kWarps>(tile, parts, pitch);
  tile.select(parts, pitch);
}

}  // namespace

Status launch_route_streaming(const RouteParams& p, RouterConfig tile, Stream stream) {
  return launch_tiles(p, tile, stream, [&]<typename T>(T, dim3 grid, const Tiling& tiling) {
    return launch_kernel<route_streaming_kernel<T>, kSharedBytes>({grid, 32 * kWarps, kSharedBytes}, stream, p, tiling);
  });
}

}  // namespace pyops
