// Prefill attention for Hopper: out = softmax(scale * Q K^T, sink) V, causal, within a window.
//
// One block stays on each SM and draws tiles of 192 rows from a shared counter, longest first. Its last warpgroup, the
// producer, finds each tile, describes its rows, and fills two pipelines in shared memory: one of queries, and one of
// keys with their values. It runs ahead across tiles, which is what keeps memory busy under a window, where a tile is a
// single step. Three consumer warpgroups own 64 rows each, so that one's exponentials overlap the others' products.

#include "attention/kernels.cuh"
#include "attention/prefill/m16_tile.cuh"
#include "common/counters.h"
#include "common/pipeline.cuh"
#include "ptx/wgmma.cuh"

namespace pyops {
namespace {

constexpr int kConsumerThreads = 3 * kWarpgroupThreads;
constexpr int kThreads = kConsumerThreads + kWarpgroupThreads;
constexpr int kRows = kHopperTileRows;
constexpr int kProducerBarrier = 1;
static_assert(kRows == kConsumerThreads / 32 * 16);

// While a lane's p of a row add up to no more than this, they are safe in fp16 and row_max can stay as it is.
constexpr float kMaxStepSum = 512;

// A block's shared memory, for steps of kKeys keys.
template <int kHeadDim_, int kKeys_>
struct Shared {
  static constexpr int kHeadDim = kHeadDim_, kKeys = kKeys_;
  using Loader = KvLoader<kHeadDim, kKeys, kWarpgroupThreads>;
  static constexpr int kQStages = kHeadDim == 64 ? 3 : 2;
  static constexpr int kKvStages = kHeadDim == 64 && kKeys == 128 ? 4 : 3;

  char q[kQStages][kRows * kHeadDim * 2];  // a stage later holds its tile's result
  char kv[kKvStages][2 * Loader::kTileBytes];
  RowTable<kRows> tables[kQStages];
  TilePlan plans[kQStages];
  Pipeline<kQStages> q_pipeline;
  Pipeline<kKvStages> kv_pipeline;
  int next_index[2];
};

template <typename S>
PYOPS_DEVICE void produce(const AttentionParams& p, const PrefillTileScheduler<kRows>& scheduler, uint32_t* counter,
                          S& shared) {
  const int thread = threadIdx.x % kWarpgroupThreads;
  PipelineState<S::kQStages> q_state;
  PipelineState<S::kKvStages> kv_state;
  const auto announce = [&](const TilePlan& plan) {
    if (thread == 0) shared.plans[q_state.stage] = plan;
    shared.q_pipeline.producer_commit(q_state);
    shared.q_pipeline.producer_commit_cp_async(q_state);
    q_state.advance();
  };

  for (int index = blockIdx.x, turn = 0; index < scheduler.count; turn ^= 1) {
    const Tile tile = scheduler(p, index);
    const int key_end = tile.num_rows > 0 ? tile.keys.end : tile.keys.begin;

    // Each tile draws the index of another, along with its last step: late, so that blocks which are free sooner come
    // first, yet soon enough to hide the latency.
    typename S::Loader loader;
    uint32_t ticket;
    const auto look_up = [&](int key) {
      if (key < key_end) loader.look_up(p, tile, key);
      if (thread == 0 && key_end - key <= S::kKeys) ticket = atom_inc(counter, scheduler.count);
    };
    look_up(tile.keys.begin);

    if (tile.num_rows > 0) {
      shared.q_pipeline.producer_acquire(q_state);
#pragma unroll 1
      for (int row = thread; row < kRows; row += kWarpgroupThreads) shared.tables[q_state.stage].describe(p, tile, row);
      const TilePlan plan(p, tile);
      load_queries<S::kHeadDim, kRows, kWarpgroupThreads>(p, tile, 0, shared_address(shared.q[q_state.stage]));
      announce(plan);
    }
#pragma unroll 1
    for (int key = tile.keys.begin; key < key_end; kv_state.advance()) {
      shared.kv_pipeline.producer_acquire(kv_state);
      const uint32_t stage = shared_address(shared.kv[kv_state.stage]);
      loader.load_k(p, tile, stage), loader.load_v(p, tile, stage);
      shared.kv_pipeline.producer_commit_cp_async(kv_state);
      if ((key += S::kKeys) < key_end) look_up(key);
    }

    if (thread == 0) shared.next_index[turn] = gridDim.x + ticket;
    named_barrier_sync(kProducerBarrier, kWarpgroupThreads);
    index = shared.next_index[turn];
  }

  shared.q_pipeline.producer_acquire(q_state);
  announce(TilePlan{});  // of no tile: the end
  cp_async_commit();
  cp_async_wait<0>();
}

// A consumer warp's rows, and the two products of its warpgroup.
template <typename T, typename S>
struct Consumer : M16Tile<T, S::kHeadDim, kRows * kAtomRowBytes> {
  using Scores = float[S::kKeys / 8][4];
  static constexpr int kAtomBytes = S::Loader::kAtomBytes;

  // Finding the largest score is a sixth of a step's instructions, and it seldom moves row_max. So long runs of keys
  // skip it, and go back only if p turns out large. That keeps the scores alive, so 128 go in halves.
  static constexpr bool kOptimistic = S::kKeys != 160;
  static constexpr int kParts = S::kKeys == 128 ? 2 : 1;
  static constexpr int kGroups = S::kKeys / 16 / kParts;

  PYOPS_DEVICE void multiply_keys(GmmaDesc keys, Scores& scores) {
    constexpr int kColumns = S::kKeys == 160 ? 80 : S::kKeys;  // of one wgmma
    wgmma_fence();
#pragma unroll
    for (int first = 0; first < S::kKeys; first += kColumns) {
      const GmmaDesc part = keys + first * kAtomRowBytes;
      wgmma<T, kColumns, false, false>(&scores[first / 8], this->q[0], part);
#pragma unroll
      for (int i = 1; i < S::kHeadDim / 16; ++i) {
        wgmma<T, kColumns, true, false>(&scores[first / 8], this->q[i], part + (i % 4 * 32 + i / 4 * kAtomBytes));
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

  // Starts out += p V for one part of a step.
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
    if (kOptimistic && __any_sync(kAllLanes, fmaxf(step_sum[0], step_sum[1]) > kMaxStepSum)) {
      this->update_row_max(scores, scale, false, kPart * kGroups * 2);
      exponentiate();
    }
    this->row_sum[0] += step_sum[0], this->row_sum[1] += step_sum[1];

    fence_operand(this->out);
    fence_operand(p_frag);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const GmmaDesc group = values + (kPart * kGroups + i) * kGroupBytes;
#pragma unroll
      for (int atom = 0; atom < S::kHeadDim / 64; ++atom) {
        wgmma<T, 64, true, true>(&this->out[atom * 8], p_frag[i], group + atom * kAtomBytes);
      }
    }
    wgmma_commit();
  }
};

template <typename T, typename S>
PYOPS_DEVICE void consume(const AttentionParams& p, S& shared) {
  using Rows = Consumer<T, S>;
  constexpr bool kQStays = S::kKeys / 2 + S::kHeadDim * 3 / 4 <= 112;  // if it fits beside both accumulators
  const int first_row = __shfl_sync(kAllLanes, threadIdx.x / 32, 0) * 16;
  PipelineState<S::kKvStages> kv_state;

  for (PipelineState<S::kQStages> q_state;; q_state.advance()) {
    shared.q_pipeline.consumer_wait(q_state);
    const TilePlan plan = shared.plans[q_state.stage];
    if (!plan.exists) return;
    const RowTable<kRows>& table = shared.tables[q_state.stage];
    const uint32_t staging = shared_address(shared.q[q_state.stage]) + first_row * kAtomRowBytes;
    Rows rows;
    if constexpr (kQStays) rows.load_q(staging, plan.negate_q);

#pragma unroll 1
    for (int key = plan.keys.begin; key < plan.keys.end; key += S::kKeys, kv_state.advance()) {
      const GmmaDesc keys = GmmaDesc::at(shared_address(shared.kv[kv_state.stage]));
      const GmmaDesc values = keys + S::Loader::kTileBytes;
      const bool is_first = key == plan.keys.begin, needs_mask = plan.needs_mask(key, S::kKeys);
      if constexpr (!kQStays) rows.load_q(staging, plan.negate_q), fence_operand(rows.q);
      shared.kv_pipeline.consumer_wait(kv_state);
      fence_proxy_async();

      typename Rows::Scores scores;
      rows.multiply_keys(keys, scores);
      if (!Rows::kOptimistic || is_first || needs_mask) {
        if (needs_mask) Rows::apply_mask(scores, {p.window}, table.last_keys + first_row, key);
        rows.update_row_max(scores, plan.scale, is_first);
      }
      rows.template multiply_values<0>(values, scores, plan.scale);
      if constexpr (Rows::kParts == 2) rows.template multiply_values<1>(values, scores, plan.scale);
      rows.wait_for_out();
      shared.kv_pipeline.consumer_release(kv_state);
    }

    __syncwarp();
    rows.template store<true>(table.targets + first_row, shared.plans[q_state.stage].v_scale, p.lse, staging);
    shared.q_pipeline.consumer_release(q_state);
  }
}

// A block's first tile takes two dependent loads to find. Meanwhile, this brings in the queries that it has if the
// batch's last sequence fills the first wave, and otherwise most likely a neighbour's.
template <int kHeadDim>
PYOPS_DEVICE void prefetch_queries(const AttentionParams& p, const PrefillTileScheduler<kRows>& scheduler) {
  const int number = scheduler.number_of(blockIdx.x);
  const int sequence = p.q_offsets ? 0 : scheduler.tiles_per_sequence.quotient(number);
  const int within = number - (p.q_offsets ? p.batch - 1 : sequence * scheduler.tiles_per_sequence.value);
  const int row = within * kRows + threadIdx.x;
  if (threadIdx.x >= kRows || row < 0 || row >= (p.q_offsets ? p.num_tokens : p.q_len) * p.group_size.value) return;
  const int head = scheduler.num_kv_heads.remainder(blockIdx.x) * p.group_size.value + p.group_size.remainder(row);
  const char* query = p.q.at(sequence, p.group_size.quotient(row), head);
#pragma unroll
  for (int offset = 0; offset < kHeadDim * 2; offset += 64) prefetch_l2(query + offset);
}

template <typename T, typename S>
__global__ void __launch_bounds__(kThreads, 1)
    prefill_hopper_kernel(const __grid_constant__ AttentionParams p,
                          const __grid_constant__ PrefillTileScheduler<kRows> scheduler, uint32_t* counter) {
  extern __shared__ __align__(1024) char memory[];
  S& shared = *reinterpret_cast<S*>(memory);
  if (threadIdx.x == 0) {
    shared.q_pipeline.init(2 * kWarpgroupThreads, kConsumerThreads);  // a thread's copies, and its part of the table
    shared.kv_pipeline.init(kWarpgroupThreads, kConsumerThreads);
  }
  prefetch_queries<S::kHeadDim>(p, scheduler);
  warm_up(p, p.q.data);
  __syncthreads();
  pdl_wait(), pdl_trigger();

  if (__shfl_sync(kAllLanes, threadIdx.x, 0) >= kConsumerThreads) {
    setmaxnreg_dec<32>();
    produce(p, scheduler, counter, shared);
  } else {
    setmaxnreg_inc<160>();
    Padding(p).clear<S::kHeadDim>(p, kConsumerThreads);
    consume<T>(p, shared);
  }
}

template <typename T, typename S>
Status launch(const AttentionParams& params, int decoded_q_len, Stream stream) {
  static_assert(sizeof(S) <= kHopperSharedBytes);
  uint32_t* counter;
  PYOPS_TRY(find_counters(stream, &counter));
  const PrefillTileScheduler<kRows> scheduler(params, decoded_q_len);
  const unsigned num_blocks =
      std::min(scheduler.count, device_attribute<cudaDevAttrMultiProcessorCount>(stream.device));
  return launch_kernel<prefill_hopper_kernel<T, S>, sizeof(S)>({num_blocks, kThreads, sizeof(S)}, stream, params,
                                                               scheduler, counter);
}

}  // namespace

Status launch_prefill_hopper(const AttentionParams& p, const AttentionConfig& config, Stream stream) {
  return visit_16_bit_type(p.dtype, [&]<typename T>(T) {
    if (config.hopper_step_keys == 64) return launch<T, Shared<128, 64>>(p, config.decode.max_q_len, stream);
    if (config.hopper_step_keys == 128) return launch<T, Shared<64, 128>>(p, config.decode.max_q_len, stream);
    return launch<T, Shared<64, 160>>(p, config.decode.max_q_len, stream);
  });
}

}  // namespace pyops
