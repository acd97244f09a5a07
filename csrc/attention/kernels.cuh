// The attention kernels' launchers, among which attention.cu chooses.
#pragma once

#include <algorithm>

#include "attention/attention.h"
#include "common/launch.cuh"
#include "common/numeric.cuh"

namespace pyops {

constexpr int kHopperTileRows = 192;

// Serves the sequences of at most `max_q_len` queries. If that is params.max_q_len, it serves the whole call, and
// clears the rows that belong to no sequence.
Status launch_decode(const AttentionParams& params, int max_q_len, ScratchAllocator& scratch, Stream stream);

// Both serve the sequences of more than `decoded_q_len` queries, and clear the rows that belong to no sequence.
Status launch_prefill(const AttentionParams& params, int decoded_q_len, Stream stream);
Status launch_prefill_hopper(const AttentionParams& params, int decoded_q_len, Stream stream);

// The most keys that `num_queries` neighbouring queries can see between them.
inline int max_visible_keys(const AttentionParams& p, int num_queries) {
  return std::min(p.kv_capacity, p.window + num_queries - 1);
}

// Calls `visit(T{}, head_dim)`, the second as an integral constant.
template <typename Visitor>
Status visit_head_type(Dtype dtype, int head_dim, Visitor visit) {
  return visit_16_bit_type(dtype, [&](auto type) {
    return head_dim == 64 ? visit(type, std::integral_constant<int, 64>{})
                          : visit(type, std::integral_constant<int, 128>{});
  });
}

}  // namespace pyops
