// The barriers of a pipeline: stages in shared memory, which producer warps fill and consumer warps empty. Needs sm_90.
#pragma once

#include "ptx/sm90.cuh"

namespace pyops {

// A position in a pipeline. Each thread keeps its own.
template <int kStages>
struct PipelineState {
  int stage = 0;
  uint32_t phase = 0;

  PYOPS_DEVICE void advance(int stages_in_use = kStages) {
    if (++stage == stages_in_use) stage = 0, phase ^= 1;
  }
};

// A barrier orders a stage's loads before the stores and cp.async that refill it, but not before a bulk copy, which is
// in the asynchronous proxy and can overtake them. So only a pipeline with kTma offers that copy, and it fences on
// release.
template <int kStages, bool kTma = false>
class Pipeline {
 public:
  using State = PipelineState<kStages>;

  // One thread calls this, before a block barrier. All stages start empty.
  PYOPS_DEVICE void init(int producer_arrivals, int consumer_threads) {
    for (int stage = 0; stage < kStages; ++stage)
      full_[stage].init(producer_arrivals), empty_[stage].init(consumer_threads);
    fence_proxy_async();
  }

  PYOPS_DEVICE void producer_acquire(State state) { empty_[state.stage].wait(state.phase ^ 1); }

  // Copies a run of bytes, whose ends lie on 16. The stage is not full until they land. The caller must still commit.
  PYOPS_DEVICE void tma_load_1d(State state, uint32_t destination, const void* source, int bytes)
    requires kTma
  {
    full_[state.stage].tma_load_1d(destination, source, bytes);
  }

  // The same on any pipeline, for an operand that only wgmma reads. That is in the copy's own proxy, and is waited for.
  PYOPS_DEVICE void tma_load_1d_for_wgmma(State state, uint32_t destination, const void* source, int bytes) {
    full_[state.stage].tma_load_1d(destination, source, bytes);
  }

  PYOPS_DEVICE void producer_commit(State state) { full_[state.stage].arrive(); }
  PYOPS_DEVICE void producer_commit_cp_async(State state) { full_[state.stage].cp_async_arrive(); }

  PYOPS_DEVICE void consumer_wait(State state) { full_[state.stage].wait(state.phase); }

  // Every thread arrives for its own reads. One lane after a __syncwarp() is no faster, and racecheck can miss that
  // order.
  PYOPS_DEVICE void consumer_release(State state) {
    if constexpr (kTma) fence_proxy_async();
    empty_[state.stage].arrive();
  }

 private:
  Mbarrier full_[kStages];
  Mbarrier empty_[kStages];
};

template <int kStages>
using TmaPipeline = Pipeline<kStages, true>;

}  // namespace pyops
