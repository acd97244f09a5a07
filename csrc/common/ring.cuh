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

// A barrier orders a slot's loads before the stores and cp.async that refill it, but not before a bulk copy, which is
// in the asynchronous proxy and can overtake them. So only a ring with kBulk offers that copy, and it fences on
// release.
template <int kSlots, bool kBulk = false>
class Ring {
 public:
  using At = Cursor<kSlots>;

  // One thread calls this, before a block barrier. All slots start empty.
  PYOPS_DEVICE void init(int arrivals_to_fill, int emptying_threads) {
    for (int slot = 0; slot < kSlots; ++slot)
      filled_[slot].init(arrivals_to_fill), emptied_[slot].init(emptying_threads);
    fence_shared_for_async();
  }

  PYOPS_DEVICE void wait_until_empty(At at) { emptied_[at.slot].wait(at.lap ^ 1); }

  // Copies a run of bytes, whose ends lie on 16. The slot is not full until they land. The caller must still arrive.
  PYOPS_DEVICE void copy_bulk(At at, uint32_t destination, const void* source, int bytes)
    requires kBulk
  {
    filled_[at.slot].copy_bulk(destination, source, bytes);
  }

  // The same on any ring, for an operand that only wgmma reads. That is in the copy's own proxy, and is waited for.
  PYOPS_DEVICE void copy_bulk_for_wgmma(At at, uint32_t destination, const void* source, int bytes) {
    filled_[at.slot].copy_bulk(destination, source, bytes);
  }

  PYOPS_DEVICE void arrive(At at) { filled_[at.slot].arrive(); }
  PYOPS_DEVICE void arrive_after_copies(At at) { filled_[at.slot].arrive_after_copies(); }

  PYOPS_DEVICE void wait_until_full(At at) { filled_[at.slot].wait(at.lap); }

  // Every thread arrives for its own reads. One lane after a __syncwarp() is no faster, and racecheck can miss that
  // order.
  PYOPS_DEVICE void release(At at) {
    if constexpr (kBulk) fence_shared_for_async();
    emptied_[at.slot].arrive();
  }

 private:
  Barrier filled_[kSlots];
  Barrier emptied_[kSlots];
};

template <int kSlots>
using BulkRing = Ring<kSlots, true>;

}  // namespace pyops
