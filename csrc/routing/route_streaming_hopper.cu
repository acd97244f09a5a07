// The router (see route.cu) for many tokens, with wgmma: tokens lie along M, and experts along N.
//
// A block owns a tile of the logits. Two producer warpgroups fill a cp.async pipeline with swizzle atoms of 64 columns:
// the tile's tokens, then its experts. One warpgroup multiplies, and the fourth is there to share the selection.

#include "ptx/wgmma.cuh"
#include "routing/route_tile.cuh"

namespace pyops {
namespace {

constexpr int kThreads = 512;
constexpr int kProducerThreads = 2 * kWarpgroupThreads;
constexpr int kTileTokens = kStreamingHopperTile.tokens;
constexpr int kAtoms = 2;          // in a stage
constexpr int kBytesAhead = 1024;  // of each token, which go to L2 while the last kernel ends
constexpr int kCopiedRows = kProducerThreads * 16 / (kAtoms * kAtomRowBytes);  // by one instruction

template <int kExperts>
struct Shape {
  static constexpr int kRows = kTileTokens + kExperts;
  static constexpr int kAtomBytes = kRows * kAtomRowBytes;
  static constexpr int kStageBytes = kAtoms * kAtomBytes;
  static constexpr int kStages = kExperts == 32 ? 6 : kExperts == 64 ? 5 : 4;
  static constexpr int kSharedBytes = kStages * kStageBytes + kExperts * sizeof(float);  // and the biases
};

// The limit leaves registers for the sort's blocks to start beside this one.
template <typename T, int kExperts>
__global__ void PYOPS_MAX_REGISTERS(kThreads, 112)
    route_streaming_hopper_kernel(const __grid_constant__ RouteParams p, const __grid_constant__ Tiling tiling) {
  using S = Shape<kExperts>;
  extern __shared__ __align__(1024) char memory[];
  TileOfLogits tile{p, tiling};
  const int lane = threadIdx.x % 32, warp = warp_id();
  const int num_vectors = static_cast<int>(p.hidden) / 8, stage_vectors = kAtoms * kAtomRowBytes / 16;
  const int num_stages = ceil_div(num_vectors, stage_vectors);

  const auto stage_address = [&](int stage) { return shared_address(memory) + stage % S::kStages * S::kStageBytes; };
  // One stage has landed, and the last is free.
  const auto meet = [] { named_barrier_sync(1, kProducerThreads + kWarpgroupThreads); };
  constexpr int kPitch = kExperts + 8;
  float* logits = reinterpret_cast<float*>(memory);
  float* biases = reinterpret_cast<float*>(memory + S::kStages * S::kStageBytes);

  warm_up(p, p.x.data), warm_up(tiling, p.x.data);
  tile.prefetch_weights();
#pragma unroll 1
  for (int row = warp; row < tile.count && blockIdx.y == 0; row += kThreads / 32)
    prefetch_l2_range(vectors_of(p.x, tile.first_token + row), min(kBytesAhead, 16 * num_vectors));
  pdl_wait(), pdl_trigger();

  if (warp >= (kThreads - kProducerThreads) / 32) {
    const int own_row = threadIdx.x % kProducerThreads / stage_vectors, own_vector = threadIdx.x % stage_vectors;
    const uint4* sources[S::kRows / kCopiedRows];
#pragma unroll
    for (int i = 0, row = own_row; i < S::kRows / kCopiedRows; ++i, row += kCopiedRows) {
      const int expert = row - kTileTokens;
      sources[i] = i < kTileTokens / kCopiedRows
                       ? (row < tile.count ? vectors_of(p.x, tile.first_token + row) : nullptr)
                       : (expert < tile.num_experts ? tile.weight_row(expert) : nullptr);
    }
#pragma unroll 1
    for (int stage = 0; stage < num_stages + S::kStages - 1; ++stage) {
      if (stage >= S::kStages - 1) cp_async_wait<S::kStages - 2>(), meet();
      const int vector = stage * stage_vectors + own_vector;
      const uint32_t target = chunk_address(stage_address(stage) + own_vector / 8 * S::kAtomBytes, own_row, own_vector);
      if (vector < num_vectors) {
#pragma unroll
        for (int i = 0; i < S::kRows / kCopiedRows; ++i) {
          if (sources[i]) cp_async_l2_256b(target + i * kCopiedRows * kAtomRowBytes, sources[i] + vector);
        }
      } else if (stage < num_stages) {
#pragma unroll
        for (int row = 0; row < S::kRows; row += kCopiedRows) st_shared_v4(target + row * kAtomRowBytes, {});
      }
      cp_async_commit();
    }
  } else if (warp < kWarpgroupThreads / 32) {
    tile.load_bias();
    if (threadIdx.x < kExperts) biases[threadIdx.x] = tile.bias();
    float sums[kExperts / 8][4] = {};
    int stage = 0;
#pragma unroll 1
    do {
      meet();
      fence_proxy_async();
      fence_operand(sums);
      wgmma_fence();
#pragma unroll
      for (int atom = 0; atom < kAtoms; ++atom) {
        const uint32_t address = stage_address(stage) + atom * S::kAtomBytes;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          wgmma<T, kExperts>(sums, GmmaDesc::at(address) + 32 * i,
                             GmmaDesc::at(address + kTileTokens * kAtomRowBytes) + 32 * i);
        }
      }
      wgmma_commit();
      wgmma_wait<0>();
      fence_operand(sums);
    } while (++stage < num_stages);
    named_barrier_sync(2, kWarpgroupThreads);
#pragma unroll
    for (int i = 0; i < kExperts / 2; ++i) sums[i / 4][i % 4] += biases[i / 4 * 8 + lane % 4 * 2 + i % 2];
    const auto store = [&](float* target, int pitch, bool is_padded) {
#pragma unroll
      for (int i = 0; i < kExperts / 2; ++i) {
        const int token = 16 * warp + lane / 4 + i % 4 / 2 * 8, expert = i / 4 * 8 + lane % 4 * 2 + i % 2;
        if (is_padded || (token < tile.count && expert < tile.num_experts))
          target[token * pitch + expert] = sums[i / 4][i % 4];
      }
    };
    tiling.logits ? store(tile.logits(logits), tile.logits_pitch(kPitch), false) : store(logits, kPitch, true);
  }
  tile.select(logits, kPitch);
}

template <typename T, int kExperts>
Status launch(const RouteParams& p, const Tiling& tiling, dim3 grid, Stream stream) {
  constexpr int kBytes = Shape<kExperts>::kSharedBytes;
  return launch_kernel<route_streaming_hopper_kernel<T, kExperts>, kBytes>({grid, kThreads, kBytes}, stream, p, tiling);
}

}  // namespace

Status launch_route_streaming_hopper(const RouteParams& p, RouterConfig tile, Stream stream) {
  return launch_tiles(p, tile, stream, [&]<typename T>(T, dim3 grid, const Tiling& tiling) {
    if (tile.experts == 32) return launch<T, 32>(p, tiling, grid, stream);
    return tile.experts == 64 ? launch<T, 64>(p, tiling, grid, stream) : launch<T, 128>(p, tiling, grid, stream);
  });
}

}  // namespace pyops
