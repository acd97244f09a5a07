// The router for many tokens, whose rows pass through a pipeline in shared memory. The taller its tile, the fewer times
// the weights are read from L2, and that bounds its speed as much as reading the tokens does.

#include "routing/route_tile.cuh"

namespace pyops {
namespace {

constexpr int kTileTokens = 64;
constexpr int kStageSteps = 8;
constexpr int kPitch = kStageSteps * kStepBytes;
constexpr int kStageBytes = kTileTokens * kPitch;
constexpr int kStages = 3;
constexpr int kSharedBytes = kStages * kStageBytes;

template <typename T>
using Tile = RouteTile<T, kTileTokens / 8>;

template <typename T>
__global__ void __launch_bounds__(kRouteThreads, 1)
    route_streaming_kernel(const __grid_constant__ RouteParams p, const __grid_constant__ Tiling tiling) {
  static_assert(Tile<T>::kSharedBytes <= kSharedBytes && kSharedBytes <= kPortableSharedBytes);
  static_assert(kPitch == 32 * 16);  // a warp copies a row
  extern __shared__ __align__(128) char memory[];
  Tile<T> tile(p, tiling);
  const int warp = threadIdx.x / 32, byte = threadIdx.x % 32 * 16, row_bytes = 2 * static_cast<int>(p.hidden);
  const int64_t row_stride = 2 * p.x.row_stride;
  const char* first_row = static_cast<const char*>(p.x.data) + (tile.first_token + warp) * row_stride;
  const auto stage_address = [&](int stage) { return shared_address(memory) + stage % kStages * kStageBytes; };
  const auto load = [&](int stage) {
    const uint32_t target = stage_address(stage) + warp * kPitch + swizzled(warp, byte);
#pragma unroll
    for (int row = 0; row < kTileTokens; row += kRouteWarps) {
      if (warp + row < tile.count && stage * kPitch + byte < row_bytes)
        cp_async(target + row * kPitch, first_row + row * row_stride + stage * kPitch + byte);
    }
    cp_async_commit();
  };

  tile.prefetch_weights();
  pdl_wait(), pdl_trigger();

  tile.start();
  for (int stage = 0; stage < kStages - 1; ++stage) load(stage);
  tile.project(kPitch, [&](int step) {
    const int stage = step / kStageSteps;
    if (step % kStageSteps == 0) {
      cp_async_wait<kStages - 2>();
      __syncthreads();
      load(stage + kStages - 1);
    }
    return stage_address(stage) - stage * kPitch;
  });
  tile.finish(memory);
}

}  // namespace

Status launch_route_streaming(const RouteParams& p, ScratchAllocator& scratch, Stream stream) {
  const int num_sms = device_attribute<cudaDevAttrMultiProcessorCount>(stream.device);
  const TileSize size = choose_tile(p.routing, {kTileTokens, kMostExperts}, 1, num_sms);
  return launch_tiles(p.routing, size, scratch, stream, [&](dim3 grid, const Tiling& tiling) {
    return visit_16_bit_type(p.dtype, [&]<typename T>(T) {
      return launch_kernel<route_streaming_kernel<T>, kSharedBytes>({grid, kRouteThreads, kSharedBytes}, stream, p,
                                                                    tiling);
    });
  });
}

}  // namespace pyops
