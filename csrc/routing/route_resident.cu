// The router for many tokens that need the norm first. A tile's rows lie whole in shared memory, so they are read once.

#include "routing/route_tile.cuh"

namespace pyops {
namespace {

constexpr int kTileTokens = 32;
constexpr int kBatch = 4;  // rows that a warp has in flight

template <typename T>
using Tile = RouteTile<T, kTileTokens / 8>;

constexpr int bytes_per_token(const RouteParams& p) { return row_pitch(p) + sizeof(WarpSums); }

template <typename T>
__global__ void __launch_bounds__(kRouteThreads, 1)
    route_resident_kernel(const __grid_constant__ RouteParams p, const __grid_constant__ Tiling tiling,
                          const __grid_constant__ NormShape shape) {
  using Norm = NormWarp<T>;
  extern __shared__ __align__(128) char memory[];
  Tile<T> tile(p, tiling);
  const uint32_t rows = shared_address(memory);
  WarpSums* warp_sums = reinterpret_cast<WarpSums*>(memory + tile.count * row_pitch(p));

  // A warp keeps to one of the norm's, in every so many rows. If the norm has more than we do, it takes several.
  const int norm_warps = shape.num_warps.value, row_step = max(shape.num_warps.quotient(kRouteWarps), 1);
  const int first_row = shape.num_warps.quotient(threadIdx.x / 32);
  const int first_warp = first_row < row_step ? shape.num_warps.remainder(threadIdx.x / 32) : norm_warps;
  const bool is_split = gridDim.y > 1;

  tile.prefetch_weights();
  pdl_wait(), pdl_trigger();

#pragma unroll 1
  for (int warp = first_warp; warp < norm_warps; warp += kRouteWarps) {
    const Norm norm(p, shape, warp);
#pragma unroll 1
    for (int first = first_row; first < tile.count; first += kBatch * row_step) {
      typename Norm::Part values[kBatch], addends[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int64_t token = tile.first_token + (first + i * row_step < tile.count ? first + i * row_step : first);
        norm.load(values[i], vectors_of(p.x, token));
        norm.load(addends[i], vectors_of(p.norm.residual, token));
      }
#pragma unroll
      for (int i = 0, row = first; i < kBatch; ++i, row += row_step) {
        if (row >= tile.count) break;
        store_warp_sum(warp_sums[row], warp, norm_warps, norm.add(values[i], values[i], addends[i]));
        norm.st_shared(rows, row, values[i]);
        if (!is_split) norm.store(vectors_of(p.norm.residual, tile.first_token + row), values[i]);
      }
    }
  }
  __syncthreads();

  // Blocks that share tokens may overwrite them only once all have read them. The last to have done so writes.
  const bool writes = !is_split || block_arrives_last(tiling.counters + kMaxSplitTiles + blockIdx.x, gridDim.y);
  tile.start();
#pragma unroll 1
  for (int warp = first_warp; warp < norm_warps; warp += kRouteWarps) {
    const Norm norm(p, shape, warp);
    typename Norm::Weights weights;
    norm.load_weights(weights);
#pragma unroll 2
    for (int row = first_row; row < tile.count; row += row_step) {
      typename Norm::Part values;
      norm.load_shared(values, rows, row);
      if (is_split && writes) norm.store(vectors_of(p.norm.residual, tile.first_token + row), values);
      norm.scale(values, weights, warp_sums[row]);
      norm.st_shared(rows, row, values);
      if (writes) norm.store(vectors_of(p.norm.out, tile.first_token + row), values);
    }
  }
  __syncthreads();
  tile.project(row_pitch(p), [&](int) { return rows; });
  tile.finish(memory);
}

}  // namespace

Status launch_route_resident(const RouteParams& p, ScratchAllocator& scratch, Stream stream) {
  const int num_sms = device_attribute<cudaDevAttrMultiProcessorCount>(stream.device);
  const int room = use_hopper_kernels(stream.device) ? kHopperSharedBytes : kPortableSharedBytes;
  const int most_tokens = std::min<int>(kTileTokens, std::bit_floor<unsigned>(room / bytes_per_token(p)));
  const TileSize size = choose_tile(p.routing, {most_tokens, kMostExperts}, 2, num_sms);
  return visit_16_bit_type(p.dtype, [&]<typename T>(T) {
    static_assert(Tile<T>::kSharedBytes <= kPortableSharedBytes);
    const int shared_bytes = std::max(size.tokens * bytes_per_token(p), Tile<T>::kSharedBytes);
    return launch_tiles(p.routing, size, scratch, stream, [&](dim3 grid, const Tiling& tiling) {
      return launch_kernel<route_resident_kernel<T>, kHopperSharedBytes>({grid, kRouteThreads, shared_bytes}, stream, p,
                                                                         tiling, NormShape(p));
    });
  });
}

}  // namespace pyops
