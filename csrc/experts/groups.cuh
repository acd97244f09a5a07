// Cuts each expert's positions into groups that a kernel multiplies at once.
#pragma once

#include "common/numeric.cuh"
#include "experts/experts.h"
#include "routing/routing.h"

namespace pyops {

struct Group {
  int expert;
  int first;  // position
  int count;
};

// Takes an entry of expert_offsets. Like slot_at(), it keeps a made-up routing from reaching outside the tensors.
PYOPS_DEVICE int bounded_offset(const ExpertsParams& p, uint32_t offset) { return min(offset, p.num_slots); }

PYOPS_DEVICE int slot_at(const ExpertsParams& p, int position) {
  return min(static_cast<uint32_t>(p.order[position]), p.num_slots - 1);
}

// In shared memory. Groups hold at most kMost positions, and begin a multiple of 16 into their expert's.
template <int kMost>
class Groups {
 public:
  // The whole block calls this, and may do so early: see load_early().
  PYOPS_DEVICE void plan(const ExpertsParams& p) {
#pragma unroll 1
    for (int expert = threadIdx.x; expert <= p.num_experts; expert += blockDim.x)
      offsets_[expert] = bounded_offset(p, load_early(p.expert_offsets + expert));
    __syncthreads();
    if (threadIdx.x < 32) {
      const int share = ceil_div(p.num_experts, 32);
      const int begin = threadIdx.x * share, end = min(begin + share, p.num_experts);
      int own = 0;
#pragma unroll 1
      for (int expert = begin; expert < end; ++expert) own += groups_of(expert);
      int running = warp_inclusive_sum(own) - own;
#pragma unroll 1
      for (int expert = begin; expert < end; running += groups_of(expert++)) first_group_[expert] = running;
      if (threadIdx.x == 31) count_ = running;
    }
    __syncthreads();
  }

  PYOPS_DEVICE int count() const { return count_; }

  // A whole warp calls this.
  PYOPS_DEVICE Group find(int index, int num_experts) const {
    int started = 0;
#pragma unroll 1
    for (int expert = threadIdx.x % 32; expert < num_experts; expert += 32) started += first_group_[expert] <= index;
    const int expert = __reduce_add_sync(kAllLanes, started) - 1;
    const int total = offsets_[expert + 1] - offsets_[expert];
    const int size = kMost == 16 ? 16 : ceil_div(total, 16 * groups_of(expert)) * 16;  // as even as may be
    const int skipped = (index - first_group_[expert]) * size;
    return {expert, offsets_[expert] + skipped, min(size, total - skipped)};
  }

  PYOPS_DEVICE int size_of(int expert) const { return max(offsets_[expert + 1] - offsets_[expert], 0); }
  PYOPS_DEVICE int groups_of(int expert) const { return ceil_div<uint32_t>(size_of(expert), kMost); }

 private:
  int offsets_[kMaxExperts + 1];
  int first_group_[kMaxExperts];
  int count_;
};

}  // namespace pyops
