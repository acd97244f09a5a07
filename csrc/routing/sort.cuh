// The sort that is fused into a router of up to 64 tokens. A token chooses an expert at most once, so an expert's slots
// are a set of tokens, which fits in a word.
#pragma once

#include "common/counters.h"
#include "common/fast_divmod.h"
#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "routing/config.h"

namespace pyops {

// In shared memory. The whole block makes each call but mark().
template <int kExperts>
class TokenSets {
  static_assert(kExperts % 128 == 0 && kMaxFusedSortTokens * kExperts <= 1 << 16);

 public:
  // A barrier must come between this and mark().
  PYOPS_DEVICE void clear() {
#pragma unroll 1
    for (int expert = threadIdx.x; expert < kExperts; expert += blockDim.x) sets_[expert] = 0;
  }

  PYOPS_DEVICE void mark(int token, int slot, int expert) {
    atomicOr(reinterpret_cast<uint32_t*>(sets_ + expert) + token / 32, 1u << token % 32);
    choices_[slot] = token * kExperts + expert;
  }

  // Marks what other blocks chose.
  PYOPS_DEVICE void mark_all(const Routing& r, FastDivmod top_k) {
#pragma unroll 1
    for (int slot = threadIdx.x; slot < static_cast<int>(r.num_tokens) * r.top_k; slot += blockDim.x)
      mark(top_k.quotient(slot), slot, __ldcg(r.ids + slot));
    __syncthreads();
  }

  PYOPS_DEVICE void sort(const Routing& r) {
    if (threadIdx.x < 32) {  // four experts a lane
#pragma unroll 1
      for (int first = 4 * threadIdx.x, total = 0; first - 4 * threadIdx.x < r.num_experts; first += 128) {
        int counts[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) counts[i] = __popcll(sets_[first + i]);
        const int end = total + warp_inclusive_sum(counts[0] + counts[1] + counts[2] + counts[3]);
#pragma unroll
        for (int i = 3, offset = end; i >= 0; --i) offsets_[first + i] = offset -= counts[i];
        total = __shfl_sync(kAllLanes, end, 31);
      }
    }
    __syncthreads();
    const int num_slots = static_cast<int>(r.num_tokens) * r.top_k;
#pragma unroll 1
    for (int slot = threadIdx.x; slot < num_slots; slot += blockDim.x) {
      const uint32_t token = choices_[slot] / kExperts, expert = choices_[slot] % kExperts;
      r.order[offsets_[expert] + __popcll(sets_[expert] & ((uint64_t{1} << token) - 1))] = slot;
    }
#pragma unroll 1
    for (int expert = blockDim.x - 1 - threadIdx.x; expert <= r.num_experts; expert += blockDim.x)
      r.expert_offsets[expert] = expert < r.num_experts ? offsets_[expert] : num_slots;
  }

 private:
  alignas(16) uint64_t sets_[kExperts];
  alignas(16) int offsets_[kExperts];
  uint16_t choices_[kMaxFusedSortTokens * kMaxTopK];  // by slot: the token and the expert
};

// How a routing kernel comes by its sort.
struct Sorting {
  bool is_fused;
  int num_blocks;  // that write ids
  FastDivmod top_k;
  uint32_t* counter;

  Status prepare(const Routing& r, int64_t blocks, Stream stream) {
    is_fused = r.expert_offsets != nullptr && r.num_tokens <= kMaxFusedSortTokens;
    if (!is_fused) return cudaSuccess;
    num_blocks = static_cast<int>(blocks), top_k = FastDivmod(r.top_k);
    return num_blocks > 1 ? find_counters(stream, &counter) : cudaSuccess;
  }

  // For select_experts(). A block on its own need not read its choices back.
  template <int kExperts>
  PYOPS_DEVICE auto observer(TokenSets<kExperts>& sets) const {
    return [this, &sets](int token, int choice, int expert) {
      if (num_blocks == 1) sets.mark(token, token * top_k.value + choice, expert);
    };
  }

  // Each of those blocks ends with this, and the last of them sorts.
  template <int kExperts>
  PYOPS_DEVICE void finish_block(const Routing& r, TokenSets<kExperts>& sets) const {
    if (!is_fused || !block_arrives_last(counter, num_blocks)) return;
    if (num_blocks > 1) sets.mark_all(r, top_k);
    sets.sort(r);
  }

  Status finish_launch(const Routing& r, Stream stream) const {
    return is_fused ? cudaSuccess : launch_sort_routing(r, stream);
  }
};

}  // namespace pyops
