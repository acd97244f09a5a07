// Prefill attention for sm_80 and later: out = softmax(scale * Q K^T, sink) V, under the mask.
//
// Two blocks stay on each SM and take tiles from the scheduler. Each of a block's four warps owns 32 rows of the tile
// (16 at head dim 128). The block walks the keys a step at a time through a pipeline in shared memory, with one barrier
// a step. It starts at the first key that the tile can see, so a window's cost does not depend on the context.

#include "attention/kernels.cuh"
#include "attention/prefill/m16_tile.cuh"

namespace pyops {
namespace {

constexpr int kThreads = 128;
constexpr int kKeys = kPortableStepKeys;
constexpr int kStages = 3;

// A block's shared memory.
template <int kHeadDim_, bool kFp8_>
struct Shared {
  static constexpr int kHeadDim = kHeadDim_, kRows = portable_tile_rows(kHeadDim);
  static constexpr bool kFp8 = kFp8_;
  static constexpr int kWarpRows = kRows / (kThreads / 32), kM16Tiles = kWarpRows / 16;
  using Loader = KvLoader<kHeadDim, kKeys, kThreads, kFp8>;
  static constexpr int kStageBytes = 2 * Loader::kTileBytes;

  char kv[kStages][kStageBytes];
  char q[kThreads / 32][kWarpRows * kHeadDim * 2];  // later the result
  RowTable<kRows> table;
  PrefillTileScheduler<kHeadDim, kRows, kKeys> scheduler;
};

// `near_end()` is called once, before the last step.
template <typename T, typename S, typename NearEnd>
PYOPS_DEVICE void attend(const AttentionParams& p, const SplitMemory& memory, const Work& work, S& shared,
                         NearEnd near_end) {
  constexpr int kHeadDim = S::kHeadDim;
  constexpr bool kFp8 = S::kFp8;
  using Loader = typename S::Loader;
  using Rows = M16Tile<T, kFp8, kHeadDim, S::kWarpRows * kAtomRowBytes>;
  const int warp = warp_id(), first_row = warp * S::kWarpRows;
  const uint32_t stages = shared_address(shared.kv), staging = shared_address(shared.q[warp]);

  const Tile tile = work.tile;
  const int first_key = work.keys.begin, num_steps = ceil_div(max(work.keys.end - first_key, 0), kKeys);
  if (num_steps == 0) near_end();
  const auto look_up = [&](Loader& loader, int step) {
    if (step < num_steps) loader.look_up(p, tile, first_key + step * kKeys);
  };
  const auto load = [&](const Loader& loader, int step, int stage) {
    const uint32_t destination = stages + stage * S::kStageBytes;
    if (step < num_steps) loader.load_k(p, tile, destination), loader.load_v(p, tile, destination);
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

  RowTable<S::kRows>& table = shared.table;
  if (lane_id() < S::kWarpRows) table.describe(p, tile, first_row + lane_id());
  if (p.tree) table.template describe_nodes<S::kWarpRows>(p, tile, first_row);
  const TilePlan plan(p, tile);
  Rows rows[S::kM16Tiles];
  cp_async_wait<kStages - 1>();
  __syncwarp();
#pragma unroll
  for (int m = 0; m < S::kM16Tiles; ++m) rows[m].load_q(staging + m * kGroupBytes);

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
    if (step == num_steps - 1) near_end();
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

#pragma unroll
    for (int m = 0; m < S::kM16Tiles; ++m)
      Rows::apply_mask(scores[m], p, plan, table, first_row + m * 16, first_key + step * kKeys);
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
          mma<ValueType<T, kFp8>>(rows[m].out[slice * 2], p_frag[m], v[0], v[1]);
          mma<ValueType<T, kFp8>>(rows[m].out[slice * 2 + 1], p_frag[m], v[2], v[3]);
        }
      }
    }
  }

  __syncwarp();
#pragma unroll
  for (int m = 0; m < S::kM16Tiles; ++m) {
    const int row = first_row + m * 16;
    if (work.split.is_whole() || rows[m].template join_run<S::kRows>(memory, work, row))
      rows[m].template store<false>(table.targets + row, plan.v_scale, p.lse, staging + m * kGroupBytes);
  }
  if (work.split.num_splits > 1)
    merge_splits<T, kHeadDim, kThreads>(memory, work.split, tile.num_rows, table.targets, plan.v_scale, p.lse);
}

template <typename T, typename S>
__global__ void __launch_bounds__(kThreads, 2)
    prefill_kernel(const __grid_constant__ AttentionParams p, const __grid_constant__ PrefillSchedule schedule) {
  extern __shared__ __align__(128) char memory[];
  S& shared = *reinterpret_cast<S*>(memory);
  warm_up(p, p.q.data), warm_up(schedule, p.q.data);
  pdl_wait(), pdl_trigger();
  const Padding padding(p);
  if (threadIdx.x < 32) shared.scheduler.init(p, schedule);
  padding.clear<S::kHeadDim>(p, kThreads);

  for (int ticket = blockIdx.x - gridDim.x, count = 0;; ++count) {
    if (threadIdx.x < 32) shared.scheduler.find(p, schedule, ticket, count);
    __syncthreads();  // and the rest of shared memory is free again
    const Work& work = shared.scheduler.work(count);
    if (work.tile.num_rows == 0) return;
    attend<T>(p, schedule.memory, work, shared, [&] {
      if (threadIdx.x < 32) shared.scheduler.draw(schedule, work, ticket);
    });
  }
}

}  // namespace

Status launch_prefill(const AttentionParams& p, const AttentionConfig& config, Stream stream) {
  return visit_head_type(p, [&]<typename T>(T, auto head_dim, auto is_fp8) {
    using S = Shared<head_dim, is_fp8>;
    static_assert(sizeof(S) <= kPortableSharedBytes);
    return launch_persistent<prefill_kernel<T, S>, S, kThreads>(p, config, stream);
  });
}

}  // namespace pyops
