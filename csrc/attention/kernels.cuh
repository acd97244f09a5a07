// The attention kernels' launchers, among which config.h chooses.
#pragma once

#include "attention/config.h"
#include "common/launch.cuh"
#include "common/numeric.cuh"

namespace pyops {

// If config.max_q_len is params.max_q_len, this serves the whole call, and clears the rows that belong to no sequence.
Status launch_decode(const AttentionParams& params, const DecodeConfig& config, Stream stream);

// Both serve the sequences that config.decode leaves, and clear the rows that belong to no sequence.
Status launch_prefill(const AttentionParams& params, const AttentionConfig& config, Stream stream);
Status launch_prefill_hopper(const AttentionParams& params, const AttentionConfig& config, Stream stream);

// Calls `visit(T{}, head_dim, is_fp8)`, the last two as integral constants.
template <typename Visitor>
Status visit_head_type(const auto& p, Visitor visit) {
  return visit_16_bit_type(p.dtype, [&](auto type) {
    return visit_bool(p.cache.is_fp8, [&](auto is_fp8) {
      return p.cache.head_dim == 64 ? visit(type, std::integral_constant<int, 64>{}, is_fp8)
                                    : visit(type, std::integral_constant<int, 128>{}, is_fp8);
    });
  });
}

}  // namespace pyops
