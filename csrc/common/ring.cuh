// The barriers of a ring of slots in shared memory, which some warps fill and others empty. Needs sm_90.
#pragma once

#include "common/ptx_hopper.cuh"

namespace pyops {

// A position in a ring. Each thread keeps its own.
template <int kSlots>
struct Cursor {
  int slot = 0;
  uint32_t lap = 0;  // only whether it is odd

  PYOPS_DEVICE void advance(int slots_in_use = kSlots) {
    if (++slot == slots_in_use) slot = 0, lap ^= 1;
  }
};

template <int kSlots>
class Ring {
 public:
  // One thread calls this, before a block barrier. All slots start empty.
  PYOPS_DEVICE void init(int arrivals_to_fill, int emptying_threads) {
    for (int slot = 0; slot < kSlots; ++slot)
      filled_[slot].init(arrivals_to_fill), emptied_[slot].init(emptying_threads);
  }

  PYOPS_DEVICE void wait_until_empty(Cursor<kSlots> at) { emptied_[at.slot].wait(at.lap ^ 1); }
  PYOPS_DEVICE Barrier& filled(Cursor<kSlots> at) { return filled_[at.slot]; }

  PYOPS_DEVICE void wait_until_full(Cursor<kSlots> at) { filled_[at.slot].wait(at.lap); }

  // Every thread arrives for its own reads. One lane after a __syncwarp() is no faster, and racecheck can miss that
  // order.
  PYOPS_DEVICE void release(Cursor<kSlots> at) { emptied_[at.slot].arrive(); }

 private:
  Barrier filled_[kSlots];
  Barrier emptied_[kSlots];
};

}  // namespace pyops
