// Searches of a running sum of weights. These are integers, so no result depends on the order in which they are added.
#pragma once

#include "common/numeric.cuh"
#include "ptx/sm90.cuh"
#include "sampling/config.h"

namespace pyops {

constexpr int kSearchThreads = 512;
constexpr int kSearchWarps = kSearchThreads / 32;

// An integer that sorts as the float does. The NaN that max_nan() returns comes above everything.
PYOPS_DEVICE uint32_t to_key(float value) { return __float_as_uint(value) ^ (__float_as_int(value) >> 31 | 1u << 31); }
PYOPS_DEVICE float from_key(uint32_t key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

struct Place {
  int index;        // -1 if the point lies past the total
  uint64_t offset;  // of the point in that item
  uint64_t weight;  // of that item
  uint64_t total;
};

// Lays `count` items end to end, each `weight(index)` long, and finds the one that covers `point(total)`. A whole block
// calls this, and each thread gets the result.
template <typename Weight, typename Point>
PYOPS_DEVICE Place locate(int count, Weight weight, Point point) {
  __shared__ uint64_t warp_sums[kSearchWarps];
  __shared__ Place found;
  const int run = ceil_div(count, kSearchThreads), begin = threadIdx.x * run, end = min(begin + run, count);
  uint64_t own = 0;
#pragma unroll 1
  for (int i = begin; i < end; ++i) own += weight(i);

  uint64_t through = warp_inclusive_sum(own), total = 0;
  if (threadIdx.x % 32 == 31) warp_sums[threadIdx.x / 32] = through;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < kSearchWarps; ++warp) {
    if (warp == threadIdx.x / 32) through += total;
    total += warp_sums[warp];
  }

  Place place{begin, point(total) - (through - own), own, total};  // the offset wraps in threads past the point
  const bool is_here = place.offset < own;
  if (is_here) {
#pragma unroll 1
    for (; place.index + 1 < end; ++place.index) {
      const uint64_t next = weight(place.index);
      if (place.offset < next) {
        place.weight = next;
        break;
      }
      place.offset -= next, place.weight -= next;
    }
    found = place;
  }
  return __syncthreads_or(is_here) ? found : Place{.index = -1, .total = total};
}

// The blocks of a cluster, which need sm_90, or one block on its own.
struct Team {
  int size;

  PYOPS_DEVICE int rank() const { return blockIdx.x & (size - 1); }

  // Also makes each block's writes visible to the others.
  PYOPS_DEVICE void sync() const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) return cluster_sync();
#endif
    __syncthreads();
  }

  // Over the blocks' copies of a shared variable.
  PYOPS_DEVICE uint64_t sum(const uint64_t& shared) const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) {
      uint64_t sum = 0;
#pragma unroll
      for (int other = 0; other < kMaxDrawCluster; ++other) {
        if (other < size) sum += *static_cast<const uint64_t*>(__cluster_map_shared_rank(&shared, other));
      }
      return sum;
    }
#endif
    return shared;
  }
};

// Radix selection by weight, a byte of the keys at a time.
struct Selector {
  static constexpr int kBins = 256;

  uint32_t low[kBins][32];  // a column for each lane, so that a warp's atomics never conflict
  uint32_t carries[kBins];  // a 64-bit atomic in shared memory would be a loop
  uint64_t sums[2][kBins];  // in turns: another block may still be reading the last pass's

  // Lays the values from `floor` up end to end, largest first, and returns the one that covers `point`, rounded down to
  // `num_bytes` of its key; or `floor` if they end sooner. `for_each(visit)` shows a thread its share of the values, an
  // array at a time. The team must sync before any of its blocks selects again, or exits.
  template <typename ForEach, typename Weight>
  PYOPS_DEVICE float select(Team team, ForEach for_each, Weight weight, uint64_t point, float floor, int num_bytes) {
    uint32_t prefix = 0;
#pragma unroll 1
    for (int shift = 24; shift >= 32 - 8 * num_bytes; shift -= 8) {
      for (int i = threadIdx.x; i < kBins * 32; i += kSearchThreads) low[i / 32][i % 32] = 0;
      if (threadIdx.x < kBins) carries[threadIdx.x] = 0;
      __syncthreads();
      const auto bin_of = [&](float value) { return (to_key(value) - prefix) >> shift; };
      for_each([&]<int kCount>(const float (&values)[kCount]) {
        uint32_t carried = 0;  // a branch on each atomic would make the next one wait for it
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const uint32_t bin = bin_of(values[i]), added = values[i] >= floor && bin < kBins ? weight(values[i]) : 0;
          carried |= (atomicAdd(&low[bin % kBins][threadIdx.x % 32], added) > ~added) << i;
        }
        if (carried == 0) return;
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          if (carried >> i & 1) atomicAdd(&carries[bin_of(values[i])], 1);
        }
      });
      __syncthreads();
      uint64_t* descending = sums[shift / 8 % 2];
      if (const unsigned bin = threadIdx.x; bin < kBins) {
        uint64_t sum = uint64_t{carries[bin]} << 32;
#pragma unroll 8
        for (int i = 0; i < 32; ++i) sum += low[bin][(bin + i) % 32];
        descending[kBins - 1 - bin] = sum;
      }
      team.sync();
      const Place place =
          locate(kBins, [&](int i) { return team.sum(descending[i]); }, [&](uint64_t) { return point; });
      if (place.index < 0) return floor;
      prefix |= static_cast<uint32_t>(kBins - 1 - place.index) << shift;
      point = place.offset;
    }
    return max(floor, from_key(prefix));
  }
};

}  // namespace pyops
