// Prefill attention for Hopper: out = softmax(scale * Q K^T, sink) V, under the mask.
//
// One block stays on each SM and takes tiles of 192 rows from the scheduler. Its last warpgroup, the producer, finds
// each tile, describes its rows, and fills two pipelines in shared memory: one of queries, and one of keys with their
// values. It runs ahead across tiles, which is what keeps memory busy under a window, where a tile is a single step.
// Three consumer warpgroups own 64 rows each, so that one's exponentials overlap the others' products.

#include "attention/kernels.cuh"
#include "attention/prefill/m16_tile.cuh"
#include "common/pipeline.cuh"
#include "ptx/wgmma.cuh"

namespace pyops {
namespace {

constexpr int kConsumerThreads = 3 * kWarpgroupThreads;
constexpr int kThreads = kConsumerThreads + kWarpgroupThreads;
constexpr int kRows = kHopperTileRows;
constexpr int kProducerBarrier = 2, kWarpgroupBarriers = 3;  // merge_splits() has 1
static_assert(kRows == kConsumerThreads / 32 * 16);

// While a lane's p of a row add up to no more than this, they are safe in fp16 and row_max can stay as it is.
constexpr float kMaxStepSum = 512;

// A block's shared memory, for steps of kKeys keys. If kSeenKeys is fewer, a tile is one step.
template <int kHeadDim_, bool kFp8_, int kKeys_, int kSeenKeys_ = kKeys_>
struct Shared {
  static constexpr int kHeadDim = kHeadDim_, kKeys = kKeys_, kSeenKeys = kSeenKeys_;
  static constexpr bool kFp8 = kFp8_;
  static constexpr bool kLong = kKeys == hopper_step_keys(kHeadDim, kFp8);  // whether a tile can have many steps
  using Loader = KvLoader<kHeadDim, kKeys, kWarpgroupThreads, kFp8>;
  static constexpr int kQStages = kHeadDim == 64 ? 3 : 2;
  static constexpr int kKvStages = (kHeadDim == 64 ? 128 : 96) * 1024 / (2 * Loader::kTileBytes);
  // A consumer holds a stage until the next is full, and FP8's is full only once the one after it is on its way.
  static_assert(kKvStages >= (kFp8 ? 3 : 2));

  // Long runs of keys take a step's p in halves, and keep as much of Q in registers as then fits into the 128 that
  // wgmma can have. It reads the rest from shared memory. Short ones load Q anew for each step.
  static constexpr int kQSlices = kLong ? (128 - kHeadDim / 2 - kKeys / 2 - kKeys / 8) / 4 : kHeadDim / 16;

  char q[kQStages][kRows * kHeadDim * 2];  // a stage later holds its tile's result
  char kv[kKvStages][2 * Loader::kTileBytes];
  RowTable<kRows> tables[kQStages];
  TilePlan plans[kQStages];
  PrefillTileScheduler<kHeadDim, kRows, kKeys, kLong> scheduler;
  Pipeline<kQStages> q_pipeline;
  Pipeline<kKvStages> kv_pipeline;

  // Each work takes one stage, and the scheduler finds one more before a stage is free for it.
  static_assert(kQStages < decltype(scheduler)::kWorks);
  static PYOPS_DEVICE PipelineState<kQStages> q_state(unsigned count) {
    return {static_cast<int>(count % kQStages), count / kQStages % 2};
  }
};

// Only the warpgroups that have some of a tile's rows work on it.
PYOPS_DEVICE bool warpgroup_has_rows(int row, int num_rows) { return row / 64 * 64 < num_rows; }

template <typename T, typename S>
PYOPS_DEVICE void produce(const AttentionParams& p, const PrefillSchedule& schedule, S& shared) {
  // Warps 0 and 1 have more rows to describe, so the others take the odd jobs.
  constexpr int kPlanner = 2, kScheduler = 3;
  const int warp = uniform(threadIdx.x / 32 % 4);
  PipelineState<S::kKvStages> kv_state;

  // A stage of FP8 is widened in place, while the next loads are in flight.
  bool is_narrow = false;
  const auto widen_last_stage = [&](auto newer_groups) {
    if (!is_narrow) return;
    const int stage = (kv_state.stage == 0 ? S::kKvStages : kv_state.stage) - 1;
    cp_async_wait<newer_groups>();
    S::Loader::template widen<T>(shared_address(shared.kv[stage]));
    shared.kv_pipeline.producer_commit({stage});
    is_narrow = false;
  };

  if (warp == kScheduler) shared.scheduler.init(p, schedule);
  for (int ticket = blockIdx.x - gridDim.x, count = 0;; ++count) {
    if (warp == kScheduler) shared.scheduler.find(p, schedule, ticket, count);
    widen_last_stage(std::integral_constant<int, 0>{});
    named_barrier_sync(kProducerBarrier, kWarpgroupThreads);
    const Work work = shared.scheduler.work(count);  // a copy goes to uniform registers; the others are too few
    const Tile& tile = work.tile;
    const bool exists = tile.num_rows > 0;

    typename S::Loader loader{};
    const auto look_up = [&](int key) {
      if (key < work.keys.end) loader.look_up(p, tile, key);
      if (warp == kScheduler && work.keys.end - key <= S::kKeys) shared.scheduler.draw(schedule, work, ticket);
    };
    if (exists) look_up(work.keys.begin);

    const auto q_state = S::q_state(count);
    shared.q_pipeline.producer_acquire(q_state);
    if (exists) {
#pragma unroll 1
      for (int row = warp * 32; warpgroup_has_rows(row, tile.num_rows); row += kWarpgroupThreads)
        shared.tables[q_state.stage].describe(p, tile, row + lane_id());
      if (warp == kPlanner) store_once(shared.plans[q_state.stage], TilePlan(p, tile));
      load_queries<S::kHeadDim, kRows, kWarpgroupThreads>(p, tile, 0, shared_address(shared.q[q_state.stage]));
    }
    shared.q_pipeline.producer_commit(q_state);
    shared.q_pipeline.producer_commit_cp_async(q_state);
    if (!exists) break;

#pragma unroll 1
    for (int key = work.keys.begin; key < work.keys.end; kv_state.advance()) {
      shared.kv_pipeline.producer_acquire(kv_state);
      const uint32_t stage = shared_address(shared.kv[kv_state.stage]);
      loader.load_k(p, tile, stage), loader.load_v(p, tile, stage);
      S::kFp8 ? cp_async_commit() : shared.kv_pipeline.producer_commit_cp_async(kv_state);
      if ((key += S::kKeys) < work.keys.end) look_up(key);
      widen_last_stage(std::integral_constant<int, 1>{});
      is_narrow = S::kFp8;
    }
  }

  cp_async_commit();
  cp_async_wait<0>();
}

// A consumer warp's rows, and the two products of its warpgroup.
template <typename T, typename S>
struct Consumer : M16Tile<T, S::kFp8, S::kHeadDim, kRows * kAtomRowBytes, S::kQSlices> {
  using Scores = float[S::kSeenKeys / 8][4];
  static constexpr int kAtomBytes = S::Loader::kAtomBytes;
  static constexpr int kGroups = S::kSeenKeys / 16 / (S::kLong ? 2 : 1);  // in a part of a step

  PYOPS_DEVICE void multiply_keys(GmmaDesc queries, GmmaDesc keys, Scores& scores) {
    constexpr int kColumns = S::kSeenKeys == 160 ? 80 : S::kSeenKeys;  // of one wgmma
    wgmma_fence();
#pragma unroll
    for (int first = 0; first < S::kSeenKeys; first += kColumns) {
      const GmmaDesc part = keys + first * kAtomRowBytes;
      wgmma<T, kColumns, false, false>(&scores[first / 8], this->q[0], part);
#pragma unroll
      for (int i = 1; i < S::kHeadDim / 16; ++i) {
        const GmmaDesc slice = part.slice(i, kAtomBytes);
        if (i < S::kQSlices) {
          wgmma<T, kColumns, true, false>(&scores[first / 8], this->q[i], slice);
        } else if constexpr (S::kHeadDim > 64) {
          wgmma<T, kColumns>(&scores[first / 8], queries.slice(i, kRows * kAtomRowBytes), slice);
        }
      }
    }
    wgmma_commit();
    wgmma_wait<0>();
    fence_operand(scores);
  }

  PYOPS_DEVICE void wait_for_out() {
    wgmma_wait<0>();
    fence_operand(this->out);
  }

  // Starts out += p V for one part of a step. Finding the largest score is a sixth of a step's instructions, and it
  // seldom moves row_max. So long runs of keys skip that, and go back here only if p turns out large.
  template <int kPart>
  PYOPS_DEVICE void multiply_values(GmmaDesc values, const Scores& scores, float scale) {
    uint32_t p_frag[kGroups][4];
    float step_sum[2];
    const auto exponentiate = [&] {
      step_sum[0] = step_sum[1] = -0.f;
#pragma unroll
      for (int i = 0; i < kGroups; ++i) this->exponentiate(scores, kPart * kGroups + i, scale, p_frag[i], step_sum);
    };
    exponentiate();
    if (kPart > 0) fence_operand(p_frag), wait_for_out();  // not in the branch: a whole warpgroup must wait alike
    if (S::kLong && __any_sync(kAllLanes, fmaxf(step_sum[0], step_sum[1]) > kMaxStepSum)) {
      // Only the rows that ask for it change, so that a row's bits owe nothing to its neighbours.
      const auto asks = [&](int row) { return (warp_reduce_max<4>(step_sum[row]) > kMaxStepSum) << row; };
      this->update_row_max(scores, scale, false, kPart * kGroups * 2, asks(0) | asks(1));
      exponentiate();
    }
    this->row_sum[0] += step_sum[0], this->row_sum[1] += step_sum[1];

    fence_operand(this->out);
    fence_operand(p_frag);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const GmmaDesc group = values + (kPart * kGroups + i) * kGroupBytes;
      wgmma<ValueType<T, S::kFp8>, S::kHeadDim, true, true>(this->out, p_frag[i], group.with_atoms_apart(kAtomBytes));
    }
    wgmma_commit();
  }

  // Attends to `keys`, less the `skipped` ones at the start of a single step. `queries` is the tile's stage.
  PYOPS_DEVICE void mainloop(const AttentionParams& p, S& shared, PipelineState<S::kKvStages>& state,
                             const TilePlan& plan, const RowTable<kRows>& table, uint32_t queries, int first_row,
                             KeyRange keys, int skipped) {
    const KeyRange plain{max(plan.unmasked.begin, keys.begin + 1), plan.unmasked.end};  // needs no mask and no maximum
    const auto load_q = [&] { this->load_q(queries + first_row * kAtomRowBytes); };
    const auto wait_for = [&](auto stage) { shared.kv_pipeline.consumer_wait(stage), fence_proxy_async(); };
    if (S::kLong && keys.begin < keys.end) load_q(), wait_for(state);

#pragma unroll 1
    for (int key = keys.begin; key < keys.end; key += S::kKeys, state.advance()) {
      const GmmaDesc stage = GmmaDesc::at(shared_address(shared.kv[state.stage]) + skipped * kAtomRowBytes);
      const bool is_first = S::kSeenKeys < S::kKeys || key == keys.begin;
      if constexpr (!S::kLong) load_q(), fence_operand(this->q), wait_for(state);

      Scores scores;
      multiply_keys(GmmaDesc::at(queries + first_row / 64 * 64 * kAtomRowBytes), stage, scores);
      if (!S::kLong || !plain.holds(key, S::kKeys)) {
        this->apply_mask(scores, p, plan, table, first_row, key + skipped);
        if (!S::kLong || is_first) this->update_row_max(scores, plan.scale, is_first);
      }
      multiply_values<0>(stage + S::Loader::kTileBytes, scores, plan.scale);
      if constexpr (S::kLong) {
        multiply_values<1>(stage + S::Loader::kTileBytes, scores, plan.scale);
        // The next step's wait and fence hide behind that product.
        if (auto next = state; key + S::kKeys < keys.end) next.advance(), wait_for(next);
      }
      wait_for_out();
      shared.kv_pipeline.consumer_release(state);
    }
  }
};

template <typename T, typename S>
PYOPS_DEVICE void consume(const AttentionParams& p, const SplitMemory& memory, S& shared) {
  const int warp = warp_id();
  PipelineState<S::kKvStages> kv_state;

  for (int count = 0;; ++count) {
    // All that the tile needs from shared memory is read at once, since a chain of such loads shows in the time.
    const auto q_state = S::q_state(count);
    shared.q_pipeline.consumer_wait(q_state);
    const Work& work = shared.scheduler.work(count);
    RowTable<kRows>& table = shared.tables[q_state.stage];
    const TilePlan plan = shared.plans[q_state.stage];
    const KeyRange keys = work.keys;
    const int num_rows = work.tile.num_rows;
    const bool is_whole = !S::kLong || work.split.is_whole();
    // The warpgroups take turns at the first rows, so that small tiles overlap. A tile's runs stay with the same ones.
    const int warpgroup = (warp / 4 + (is_whole ? count : 0u)) % 3, first_row = warpgroup * 64 + warp % 4 * 16;
    const int top_last_key = table.last_keys[warpgroup * 64];
    if (num_rows == 0) return;

    if (warpgroup_has_rows(first_row, num_rows)) {
      const uint32_t queries = shared_address(shared.q[q_state.stage]), staging = queries + first_row * kAtomRowBytes;
      const int skipped =
          clamp(Mask{p.window}.first_key(top_last_key) - keys.begin, 0, S::kKeys - S::kSeenKeys) / 8 * 8;
      if (p.tree) table.describe_nodes<16>(p, work.tile, first_row);  // the producer has too few registers
      Consumer<T, S> rows;
      rows.mainloop(p, shared, kv_state, plan, table, queries, first_row, keys, skipped);

      // The result replaces Q, which the whole warpgroup's products may read.
      S::kQSlices < S::kHeadDim / 16 ? named_barrier_sync(kWarpgroupBarriers + warp / 4, kWarpgroupThreads)
                                     : __syncwarp();
      bool stores = true;
      if (!is_whole) stores = rows.template join_run<kRows>(memory, work, first_row);
      if (stores) rows.template store<true>(table.targets + first_row, plan.v_scale, p.lse, staging);
    } else {
      for (int key = keys.begin; key < keys.end; key += S::kKeys, kv_state.advance())
        shared.kv_pipeline.consumer_wait(kv_state), shared.kv_pipeline.consumer_release(kv_state);
    }
    if (!is_whole && work.split.num_splits > 1)
      merge_splits<T, S::kHeadDim, kConsumerThreads>(memory, work.split, num_rows, table.targets, plan.v_scale, p.lse);
    shared.q_pipeline.consumer_release(q_state);
  }
}

// A block's first tile takes a load to find. Meanwhile, this brings in the queries that it has if the batch's last
// sequence fills the first wave, and otherwise most likely a neighbour's.
template <int kHeadDim>
PYOPS_DEVICE void prefetch_queries(const AttentionParams& p, const PrefillSchedule& schedule) {
  const int num_rows = (p.q_offsets ? p.num_tokens : p.q_len) * p.group_size.value;
  const int row = (ceil_div(num_rows, kRows) - 1 - schedule.num_kv_heads.quotient(blockIdx.x)) * kRows + threadIdx.x;
  if (threadIdx.x >= kRows || row < 0 || row >= num_rows) return;
  const int head = schedule.num_kv_heads.remainder(blockIdx.x) * p.group_size.value + p.group_size.remainder(row);
  const char* query = p.q.at(p.q_offsets ? 0 : p.batch - 1, p.group_size.quotient(row), head);
#pragma unroll
  for (int offset = 0; offset < kHeadDim * 2; offset += 64) prefetch_l2(query + offset);
}

template <typename T, typename S>
__global__ void __launch_bounds__(kThreads, 1)
    prefill_hopper_kernel(const __grid_constant__ AttentionParams p, const __grid_constant__ PrefillSchedule schedule) {
  extern __shared__ __align__(1024) char memory[];
  // uniform() keeps the compiler from reading the address from a special register again in every step.
  S& shared = *static_cast<S*>(__cvta_shared_to_generic(uniform(shared_address(memory))));
  if (threadIdx.x == 0) {
    shared.q_pipeline.init(2 * kWarpgroupThreads, kConsumerThreads);  // a thread's copies, and its part of the table
    shared.kv_pipeline.init(kWarpgroupThreads, kConsumerThreads);
  }
  prefetch_queries<S::kHeadDim>(p, schedule);
  warm_up(p, p.q.data), warm_up(schedule, p.q.data);
  __syncthreads();
  pdl_wait(), pdl_trigger();

  if (uniform(threadIdx.x) >= kConsumerThreads) {
    setmaxnreg_dec<32>();
    produce<T>(p, schedule, shared);
  } else {
    setmaxnreg_inc<160>();
    Padding(p).clear<S::kHeadDim>(p, kConsumerThreads);
    consume<T>(p, schedule.memory, shared);
  }
}

template <typename T, typename S>
Status launch(const AttentionParams& p, const AttentionConfig& config, Stream stream) {
  static_assert(sizeof(S) <= kHopperSharedBytes);
  return launch_persistent<prefill_hopper_kernel<T, S>, S, kThreads>(p, config, stream);
}

}  // namespace

Status launch_prefill_hopper(const AttentionParams& p, const AttentionConfig& config, Stream stream) {
  return visit_head_type(p, [&]<typename T>(T, auto head_dim, auto is_fp8) {
    if constexpr (head_dim == 64) {
      if (config.prefill.steps.seen == 80) return launch<T, Shared<64, is_fp8, 96, 80>>(p, config, stream);
      if (config.prefill.steps.seen == 144) return launch<T, Shared<64, is_fp8, 160, 144>>(p, config, stream);
      if (config.prefill.steps.seen == 160) return launch<T, Shared<64, is_fp8, 160>>(p, config, stream);
    }
    return launch<T, Shared<head_dim, is_fp8, hopper_step_keys(head_dim, is_fp8)>>(p, config, stream);
  });
}

}  // namespace pyops
