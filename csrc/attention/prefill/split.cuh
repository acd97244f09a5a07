// A prefill tile whose keys are taken in several runs, each with a softmax of its own.
//
// Either blocks share the runs, and the last to finish merges them all, or one block takes them in turn and merges as
// it goes. Both merge one run at a time, in the order of the keys, and so give the same bits.
#pragma once

#include "attention/softmax.cuh"
#include "attention/tile.cuh"

namespace pyops {

struct SplitMemory {
  void* states;        // [kv_heads][saved_per_head] of SavedRows, for splits
  void* own_states;    // [blocks][rows / 8], for a block that takes runs in turn
  uint32_t* counters;  // one of tickets, then one for each tile that is split
};

struct Split {
  int first_saved;  // of [num_splits][the tile's rows / 8] states
  int counter;
  int index;       // of this run
  int num_splits;  // 1 if a single block takes all the runs
  bool continues;  // and this is not its last

  PYOPS_DEVICE bool is_whole() const { return index == 0 && !saves(); }
  PYOPS_DEVICE bool resumes() const { return index > 0 && num_splits == 1; }
  PYOPS_DEVICE bool saves() const { return continues || num_splits > 1; }
};

// The states of eight rows in global memory, as a warp's lanes hold them: a quarter of a row's columns and sum each.
template <int kHeadDim>
struct SavedRows {
  using State = SoftmaxState<kHeadDim / 4>;

  float4 out[kHeadDim / 16][32];
  float2 max_and_sum[32];

  PYOPS_DEVICE State load() const {
    __builtin_assume(__isGlobal(this));
    State state;
#pragma unroll
    for (int i = 0; i < kHeadDim / 16; ++i) reinterpret_cast<float4*>(state.out)[i] = out[i][lane_id()];
    const float2 pair = max_and_sum[lane_id()];
    state.row_max = pair.x, state.row_sum = pair.y;
    return state;
  }

  PYOPS_DEVICE void store(const State& state) {
#pragma unroll
    for (int i = 0; i < kHeadDim / 16; ++i)
      st_global(&out[i][lane_id()], reinterpret_cast<const float4*>(state.out)[i]);
    st_global(&max_and_sum[lane_id()], float2{state.row_max, state.row_sum});
  }
};

// The block's first kThreads threads call this once they have saved their states. It stores the tile if they were last.
template <typename T, int kHeadDim, int kThreads>
PYOPS_DEVICE void merge_splits(const SplitMemory& memory, const Split& split, int num_rows, const RowTarget* targets,
                               float v_scale, float* lse) {
  using State = SavedRows<kHeadDim>::State;
  constexpr int kBarrier = 1, kLoads = kHeadDim == 64 ? 6 : 2;  // by the registers that a thread has
  named_barrier_sync(kBarrier, kThreads);
  const bool is_last = threadIdx.x == 0 && arrive_last(memory.counters + split.counter, split.num_splits);
  if (!__any_sync(kAllLanes, named_barrier_or(kBarrier, kThreads, is_last))) return;  // the vote shows it to be uniform

  const int stride = ceil_div(num_rows, 8), num_splits = split.num_splits;
#pragma unroll 1
  for (int rows = warp_id(); rows < stride; rows += kThreads / 32) {
    const auto* saved = static_cast<const SavedRows<kHeadDim>*>(memory.states) + split.first_saved + rows;
    State total;
#pragma unroll 1
    for (int first = 0; first < num_splits; first += kLoads) {
      State parts[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (first + i < num_splits) parts[i] = saved[(first + i) * stride].load();
      }
#pragma unroll
      for (const State& part : parts) total = State::merge({total, part});
    }

    const RowTarget target = targets[rows * 8 + lane_id() / 4];
    const float factor =
        target.finish(total.row_max, warp_reduce_sum<4>(total.row_sum), lane_id() % 4 == 0, lse) * v_scale;
#pragma unroll
    for (int i = 0; i < kHeadDim / 8; ++i) {
      const uint32_t pair = pack<T>(total.out[i * 2] * factor, total.out[i * 2 + 1] * factor);
      if (target.out) st_global(target.out + i * 16 + lane_id() % 4 * 4, pair);
    }
  }
}

}  // namespace pyops
