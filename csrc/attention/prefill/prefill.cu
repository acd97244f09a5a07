// Prefill attention for sm_80 and later: out = softmax(scale * Q K^T, sink) V, causal, within a window.
//
// A block owns one tile, and each of its four warps 32 rows of it (16 at head dim 128). The block walks the tile's keys
// a step at a time through a pipeline in shared memory, with one barrier a step. It starts at the first key that the
// tile can see, so a window's cost does not depend on the context.

#include "attention/kernels.cuh"
#include "attention/prefill/m16_tile.cuh"

namespace pyops {
namespace {

constexpr int kThreads = 128;
constexpr int kKeys = 48;  // in a step. Three steps cover what a tile sees through a window of 128.
constexpr int kStages = 3;

template <int kHeadDim>
struct Shape {
  static constexpr int kM16Tiles = 128 / kHeadDim;  // in a warp
  static constexpr int kWarpRows = 16 * kM16Tiles;
  static constexpr int kRows = kWarpRows * kThreads / 32;
  using Loader = KvLoader<kHeadDim, kKeys, kThreads>;
  static constexpr int kStageBytes = 2 * Loader::kTileBytes;
  static constexpr int kWarpQBytes = kWarpRows * kHeadDim * 2;
  static constexpr int kSharedBytes = kStages * kStageBytes + kThreads / 32 * kWarpQBytes;
  static_assert(kSharedBytes + sizeof(RowTable<kRows>) <= kPortableSharedBytes);
};

template <typename T, int kHeadDim, bool kFp8, typename S = Shape<kHeadDim>>
__global__ void __launch_bounds__(kThreads, 2)
    prefill_kernel(const __grid_constant__ AttentionParams p,
                   const __grid_constant__ PrefillTileScheduler<S::kRows> scheduler) {
  using Loader = typename S::Loader;
  using Rows = M16Tile<T, kHeadDim, S::kWarpRows * kAtomRowBytes>;
  extern __shared__ __align__(128) char shared[];
  const int lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  const int first_row = warp * S::kWarpRows;
  const uint32_t stages = shared_address(shared);
  const uint32_t staging = stages + kStages * S::kStageBytes + warp * S::kWarpQBytes;

  warm_up(p, p.q.data);
  pdl_wait(), pdl_trigger();
  const Padding padding(p);
  const Tile tile = blockIdx.x < scheduler.count ? scheduler(p, blockIdx.x) : Tile{};
  padding.clear<kHeadDim>(p, kThreads);
  if (tile.num_rows == 0) return;

  // Steps at fixed distances from the sequence's own first key make a row's sums independent of which rows share its
  // tile, and of where its keys are stored.
  int first_key = tile.keys.begin;
  if (p.batch_invariant) first_key -= (first_key - Sequence(p, tile.sequence).kv_begin) % kKeys;
  const int num_steps = tile.keys.end > tile.keys.begin ? ceil_div(tile.keys.end - first_key, kKeys) : 0;
  const auto look_up = [&](Loader& loader, int step) {
    if (step < num_steps) loader.look_up(p, tile, first_key + step * kKeys);
  };
  const auto load = [&](const Loader& loader, int step, int stage) {
    const uint32_t destination = stages + stage * S::kStageBytes;
    if (step < num_steps && kFp8) loader.template load_fp8<true>(p, tile, destination);
    if (step < num_steps && !kFp8) loader.load_k(p, tile, destination), loader.load_v(p, tile, destination);
    cp_async_commit();
  };

  // Fill all but one stage. Q comes first, and needs no page id.
  Loader loaders[kStages];
#pragma unroll
  for (int step = 0; step < kStages; ++step) look_up(loaders[step], step);
  load_queries<kHeadDim, S::kWarpRows, 32>(p, tile, first_row, staging);
  cp_async_commit();
#pragma unroll
  for (int step = 0; step < kStages - 1; ++step) load(loaders[step], step, step);
  Loader& loader = loaders[kStages - 1];

  __shared__ RowTable<S::kRows> table;
  if (lane < S::kWarpRows) table.describe(p, tile, first_row + lane);
  const TilePlan plan(p, tile);
  Rows rows[S::kM16Tiles];
  cp_async_wait<kStages - 1>();
  __syncwarp();
#pragma unroll
  for (int m = 0; m < S::kM16Tiles; ++m) rows[m].load_q(staging + m * kGroupBytes, plan.negate_q);

  int stage = 0;
#pragma unroll 1
  for (int step = 0; step < num_steps; ++step) {
    const uint32_t keys = stages + stage * S::kStageBytes;
    cp_async_wait<kStages - 2>();
    if constexpr (kFp8) Loader::template widen<T>(keys);
    __syncthreads();  // this step has landed, and every warp has left the last one's stage
    load(loader, step + kStages - 1, stage == 0 ? kStages - 1 : stage - 1);
    look_up(loader, step + kStages);
    stage = stage == kStages - 1 ? 0 : stage + 1;
    if (first_row >= tile.num_rows) continue;

    // scores = Q K^T. One ldmatrix brings 16 keys by 16 columns.
    const uint32_t fragment = fragment_address(keys);
    float scores[S::kM16Tiles][kKeys / 8][4] = {};
#pragma unroll
    for (int slice = 0; slice < kHeadDim / 16; ++slice) {
#pragma unroll
      for (int group = 0; group < kKeys / 16; ++group) {
        uint32_t k[4];
        ldmatrix_x4(k, slice_address(fragment, slice, Loader::kAtomBytes) + group * kGroupBytes);
#pragma unroll
        for (int m = 0; m < S::kM16Tiles; ++m) {
          mma<T>(scores[m][group * 2], rows[m].q[slice], k[0], k[2]);
          mma<T>(scores[m][group * 2 + 1], rows[m].q[slice], k[1], k[3]);
        }
      }
    }

    if (const int key = first_key + step * kKeys; plan.needs_mask(key, kKeys)) {
#pragma unroll
      for (int m = 0; m < S::kM16Tiles; ++m)
        Rows::apply_mask(scores[m], {p.window}, table.last_keys + first_row + m * 16, key);
    }
#pragma unroll
    for (int m = 0; m < S::kM16Tiles; ++m) rows[m].update_row_max(scores[m], plan.scale, step == 0);

    // out += p V. A group's exponentials overlap the products of the group before.
#pragma unroll
    for (int group = 0; group < kKeys / 16; ++group) {
      uint32_t p_frag[S::kM16Tiles][4];
#pragma unroll
      for (int m = 0; m < S::kM16Tiles; ++m)
        rows[m].exponentiate(scores[m], group, plan.scale, p_frag[m], rows[m].row_sum);
#pragma unroll
      for (int slice = 0; slice < kHeadDim / 16; ++slice) {
        uint32_t v[4];
        ldmatrix_x4_trans(
            v, slice_address(fragment, slice, Loader::kAtomBytes) + group * kGroupBytes + Loader::kTileBytes);
#pragma unroll
        for (int m = 0; m < S::kM16Tiles; ++m) {
          mma<T>(rows[m].out[slice * 2], p_frag[m], v[0], v[1]);
          mma<T>(rows[m].out[slice * 2 + 1], p_frag[m], v[2], v[3]);
        }
      }
    }
  }

  __syncwarp();
#pragma unroll
  for (int m = 0; m < S::kM16Tiles; ++m)
    rows[m].template store<false>(table.targets + first_row + m * 16, plan.v_scale, p.lse, staging + m * kGroupBytes);
}

}  // namespace

Status launch_prefill(const AttentionParams& p, const AttentionConfig& config, Stream stream) {
  return visit_head_type(p, [&]<typename T>(T, auto head_dim, auto is_fp8) {
    using S = Shape<head_dim>;
    const PrefillTileScheduler<S::kRows> scheduler(p, config.decode.max_q_len);
    const LaunchShape shape{static_cast<unsigned>(std::max(scheduler.count, 1)), kThreads, S::kSharedBytes};
    return launch_kernel<prefill_kernel<T, head_dim, is_fp8>, S::kSharedBytes>(shape, stream, p, scheduler);
  });
}

}  // namespace pyops
