// A stable counting sort of slots by expert. Absent experts share one last bin.
//
// A block places a chunk of the slots, and each of its first eight warps a span of that. A slot's position is the
// number of slots in lower bins, plus those of its own bin that come before it: in earlier chunks, in earlier spans,
// and in lower lanes. With several chunks, a launch beforehand counts each one's bins.

#include "common/fast_divmod.h"
#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "routing/routing.h"

namespace pyops {
namespace {

constexpr int kThreads = 1024;
constexpr int kMostChunks = 64;  // each block reads all their counts
constexpr int kSpans = 8;
constexpr int kBinThreads = kMaxRoutedExperts / 2 + 1;  // that own bins: one each, or two neighbours if there are more

struct SortParams {
  Routing routing;
  int num_slots;
  int span;  // a multiple of 32
  FastDivmod num_bins;
  int* chunk_counts;  // [chunks, bins]

  PYOPS_DEVICE int bin_of(int slot) const {
    return min(static_cast<uint32_t>(load_early(routing.ids + slot)), routing.num_experts);
  }
  PYOPS_DEVICE int chunk_begin() const { return blockIdx.x * kSpans * span; }
  PYOPS_DEVICE int chunk_end() const { return min(chunk_begin() + kSpans * span, num_slots); }
};

// Calls `visit(i, bin)` for the thread's bins.
template <int kOwnBins, typename Visitor>
PYOPS_DEVICE void for_own_bins(const SortParams& p, Visitor visit) {
#pragma unroll
  for (int i = 0; i < kOwnBins; ++i) {
    if (const int bin = kOwnBins * threadIdx.x + i; bin < p.num_bins.value) visit(i, bin);
  }
}

template <int kOwnBins>
__global__ void __launch_bounds__(kThreads) count_kernel(const __grid_constant__ SortParams p) {
  __shared__ int counts[kOwnBins * kBinThreads];
  warm_up(p, p.routing.ids);
  for_own_bins<kOwnBins>(p, [&](int, int bin) { counts[bin] = 0; });
  __syncthreads();
  pdl_wait(), pdl_trigger();
#pragma unroll 1
  for (int slot = p.chunk_begin() + threadIdx.x; slot < p.chunk_end(); slot += blockDim.x)
    atomicAdd(counts + p.bin_of(slot), 1);
  __syncthreads();
  for_own_bins<kOwnBins>(p, [&](int, int bin) { p.chunk_counts[blockIdx.x * p.num_bins.value + bin] = counts[bin]; });
}

template <int kOwnBins>
__global__ void __launch_bounds__(kThreads) place_kernel(const __grid_constant__ SortParams p) {
  constexpr int kMaxBins = kOwnBins * kBinThreads;
  __shared__ int next[kSpans][kMaxBins];  // a span's next position in a bin, counted from the chunk's first there
  __shared__ int totals[kMaxBins], starts[kMaxBins], warp_totals[32];
  const int thread = threadIdx.x, lane = thread % 32, warp = thread / 32, num_bins = p.num_bins.value;
  const bool is_alone = gridDim.x == 1;
  warm_up(p, p.routing.ids);
  for_own_bins<kOwnBins>(p, [&](int, int bin) {
    for (int span = 0; span < kSpans; ++span) next[span][bin] = 0;
    totals[bin] = starts[bin] = 0;
  });
  __syncthreads();

  // If there is a count_kernel, it has waited for the ids, and all this runs beside it: see load_early().
  if (is_alone) pdl_wait(), pdl_trigger();
  const int begin = p.chunk_begin() + warp * p.span, end = warp < kSpans ? min(begin + p.span, p.num_slots) : 0;
  const auto bin_or_none = [&](int slot) { return slot < end ? p.bin_of(slot) : -1; };
  int bin = bin_or_none(begin + lane), next_bin = bin_or_none(begin + 32 + lane);
  if (bin >= 0) atomicAdd(&next[warp][bin], 1);
  if (next_bin >= 0) atomicAdd(&next[warp][next_bin], 1);
#pragma unroll 1
  for (int slot = begin + 64 + lane; slot < end; slot += 32) atomicAdd(&next[warp][p.bin_of(slot)], 1);
  uint32_t alike = __match_any_sync(kAllLanes, bin);
  __syncthreads();
  int sizes[kOwnBins] = {};
  for_own_bins<kOwnBins>(p, [&](int i, int bin) {
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const int count = next[span][bin];
      next[span][bin] = sizes[i], sizes[i] += count;
    }
  });

  if (!is_alone) {
    pdl_wait(), pdl_trigger();
    constexpr int kBatch = 9;
#pragma unroll 1
    for (int first = thread, size = gridDim.x * num_bins; first < size; first += kBatch * blockDim.x) {
      int counts[kBatch];
#pragma unroll
      for (int i = 0, at = first; i < kBatch; ++i, at += blockDim.x) counts[i] = at < size ? p.chunk_counts[at] : 0;
#pragma unroll
      for (int i = 0, at = first; i < kBatch; ++i, at += blockDim.x) {
        if (at >= size) break;
        atomicAdd((at < blockIdx.x * num_bins ? starts : totals) + p.num_bins.remainder(at), counts[i]);
      }
    }
    __syncthreads();
    for_own_bins<kOwnBins>(p, [&](int i, int bin) { sizes[i] = starts[bin] + totals[bin]; });
  }

  int offset = 0, total = 0;
  for (const int size : sizes) total += size;
  const bool has_bins = kOwnBins * 32 * warp < num_bins;
  if (has_bins) {
    offset = warp_inclusive_sum(total) - total;
    if (lane == 31) warp_totals[warp] = offset + total;
  }
  __syncthreads();
  if (has_bins) offset += __reduce_add_sync(kAllLanes, lane < warp ? warp_totals[lane] : 0);
  for_own_bins<kOwnBins>(p, [&](int i, int bin) {
    starts[bin] += offset;
    if (blockIdx.x == 0) p.routing.expert_offsets[bin] = offset;
    offset += sizes[i];
  });
  __syncthreads();

#pragma unroll 1
  for (int slot = begin + lane; slot - lane < end; slot += 32) {
    const int place = bin < 0 ? 0 : next[warp][bin] + __popc(alike & ((1u << lane) - 1));
    __syncwarp();
    if (bin >= 0) p.routing.order[starts[bin] + place] = slot;
    if (bin >= 0 && alike >> lane == 1) next[warp][bin] = place + 1;
    __syncwarp();
    alike = __match_any_sync(kAllLanes, bin = next_bin);
    next_bin = bin_or_none(slot + 64);
  }
}

template <int kOwnBins>
Status launch(const Routing& r, Stream stream) {
  const int num_slots = static_cast<int>(r.num_tokens) * r.top_k, num_bins = r.num_experts + 1;
  const int most_chunks = num_slots <= kThreads ? 1 : kMostChunks;
  const int span = std::max(1, ceil_div(num_slots, most_chunks * kSpans * 32)) * 32;
  const unsigned num_chunks = std::max(1, ceil_div(num_slots, kSpans * span));
  SortParams p{r, num_slots, span, FastDivmod(num_bins)};
  const auto block = [&](int least_warps) { return 32u * std::max(least_warps, ceil_div(num_bins, 32 * kOwnBins)); };
  if (num_chunks == 1) return launch_kernel<place_kernel<kOwnBins>>({1, block(kSpans)}, stream, p);
  p.chunk_counts = stream.scratch<int>(num_chunks * num_bins);
  PYOPS_TRY(launch_kernel<count_kernel<kOwnBins>>({num_chunks, block(16)}, stream, p));
  return launch_kernel<place_kernel<kOwnBins>>({num_chunks, block(num_bins > 64 ? 32 : 16)}, stream, p);
}

}  // namespace

Status launch_sort_routing(const Routing& r, Stream stream) {
  if (r.expert_offsets == nullptr) return cudaSuccess;
  return r.num_experts < kBinThreads ? launch<1>(r, stream) : launch<2>(r, stream);
}

}  // namespace pyops
