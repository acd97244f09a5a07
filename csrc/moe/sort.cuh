// A stable counting sort of slots by expert. Absent experts share one last bin.
//
// Eight warps of a block each place a span of the slots. A slot's position is the number of slots in lower bins, plus
// those in its own bin that come before it: before the block's, in earlier warps' spans, and in lower lanes. Each block
// counts all the slots for itself, which costs less than hearing from the others would.
#pragma once

#include "common/counters.h"
#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "moe/routing.h"

namespace pyops {

constexpr int kSortWarps = 8;
constexpr int kSortsInPassing = 1024;  // up to this many slots, the router's last block sorts them

// In shared memory. Its rows have an entry for each bin.
struct SortTable {
  static constexpr int kTotal = kSortWarps, kBefore = kSortWarps + 1, kRows = kSortWarps + 2;
  int counts[kRows * (kMaxExperts + 1)];
};

// A block of at least kSortWarps warps calls this, to place the slots from `begin` on: `span` of them a warp.
template <bool kAlone>
PYOPS_DEVICE void sort_slots(const Routing& r, int begin, int span, SortTable& table) {
  const int num_slots = static_cast<int>(r.num_tokens) * r.top_k, num_bins = r.num_experts + 1;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const auto row = [&](int index) { return table.counts + index * num_bins; };
  const auto load = [&](int slot) { return slot < num_slots ? __ldcg(r.ids + slot) : 0; };
  const auto bin_of = [&](uint32_t id) -> int { return min(id, r.num_experts); };
  const int own_begin = begin + warp * span, own_end = warp < kSortWarps ? min(own_begin + span, num_slots) : 0;
  const int first_id = load(own_begin + lane);
  const auto own_bin = [&](int slot) { return bin_of(slot < own_begin + 32 ? first_id : load(slot)); };

  constexpr int kBatch = kAlone ? 1 : 16;
  int ids[kBatch];
  const auto load_batch = [&](int first) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) ids[i] = load(first + i * blockDim.x);
  };
  if constexpr (!kAlone) load_batch(threadIdx.x);
  for (int i = threadIdx.x; i < SortTable::kRows * num_bins; i += blockDim.x) table.counts[i] = 0;
  __syncthreads();

  for (int slot = own_begin + lane; slot < own_end; slot += 32) atomicAdd(row(warp) + own_bin(slot), 1);
  for (int first = threadIdx.x; !kAlone && first < num_slots; first += kBatch * blockDim.x) {
    uint32_t bins[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) bins[i] = bin_of(ids[i]);
    load_batch(first + kBatch * blockDim.x);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slot = first + i * blockDim.x;
      if (slot < num_slots) atomicAdd(row(slot < begin ? SortTable::kBefore : SortTable::kTotal) + bins[i], 1);
    }
  }
  __syncthreads();

  for (int bin = threadIdx.x; bin < num_bins; bin += blockDim.x) {
    int counts[kSortWarps];
#pragma unroll
    for (int i = 0; i < kSortWarps; ++i) counts[i] = row(i)[bin];
    const int before = row(SortTable::kBefore)[bin], total = before + row(SortTable::kTotal)[bin];
    int running = before;
#pragma unroll
    for (int i = 0; i < kSortWarps; running += counts[i++]) row(i)[bin] = running;
    row(SortTable::kTotal)[bin] = kAlone ? running : total;
  }
  __syncthreads();

  const bool writes_offsets = begin == 0 && warp == 0;
  if (own_begin >= own_end && !writes_offsets) return;
  int* next = row(warp);  // position, for each bin
  const int share = ceil_div(num_bins, 32), first_bin = lane * share, end_bin = min(first_bin + share, num_bins);
  int own = 0;
  for (int bin = first_bin; bin < end_bin; ++bin) own += row(SortTable::kTotal)[bin];
  for (int bin = first_bin, offset = lanes_running_sum(own) - own; bin < end_bin; ++bin) {
    if (writes_offsets) r.expert_offsets[bin] = offset;
    next[bin] += offset;
    offset += row(SortTable::kTotal)[bin];
  }
  for (int first = own_begin; first < own_end; first += 32) {
    const int slot = first + lane, bin = slot < own_end ? own_bin(slot) : -1;
    const uint32_t alike = __match_any_sync(kAllLanes, bin);
    __syncwarp();
    const int position = bin < 0 ? 0 : next[bin] + __popc(alike & ((1u << lane) - 1));
    __syncwarp();
    if (bin < 0) continue;
    r.order[position] = slot;
    if (alike >> lane == 1) next[bin] = position + 1;
  }
}

// How a routing kernel comes by its sort.
struct Sorting {
  bool in_passing;
  uint32_t* counter;

  // `num_blocks` is how many write ids.
  Status prepare(const Routing& r, int64_t num_blocks, Queue queue) {
    in_passing = r.expert_offsets != nullptr && r.num_tokens * r.top_k <= kSortsInPassing;
    return in_passing && num_blocks > 1 ? find_counters(queue, &counter) : cudaSuccess;
  }

  // Those blocks end with this. The table may take the place of anything that they had in shared memory.
  PYOPS_DEVICE void finish_block(const Routing& r, int num_blocks, SortTable& table) const {
    if (!in_passing || !block_arrives_last(counter, num_blocks)) return;
    sort_slots<true>(r, 0, ceil_div(static_cast<int>(r.num_tokens) * r.top_k, 32 * kSortWarps) * 32, table);
  }

  Status finish_launch(const Routing& r, Queue queue) const {
    return r.expert_offsets == nullptr || in_passing ? cudaSuccess : launch_sort_routing(r, queue);
  }
};

}  // namespace pyops
