// Which kernel multiplies a call's two projections.
#pragma once

#include "common/config.h"

namespace pyops {

constexpr int kMaxSlotGemvSlots = 4;          // of its one token
constexpr int kMaxGemvSlotsPerExpert = 14;    // on average; up to here, most experts have one group of 16
constexpr int kMaxHopperGemvTokens = 16;      // so that every expert has one group, however they crowd
constexpr int kMaxGemvColumns = 3072;         // whose inputs a block holds in its registers
constexpr int kMaxHopperGemmColumns = 10112;  // whose scales leave shared memory for a stage of weights

enum class ExpertsKernel { kSlotGemvHopper, kGemv, kGemvHopper, kGemm, kGemmHopper };

// `columns` are those of the wider projection.
constexpr ExpertsKernel choose_experts(int num_tokens, int top_k, int num_experts, int columns, bool batch_invariant,
                                       Gpu gpu) {
  using enum ExpertsKernel;
  if (columns > kMaxGemvColumns) return gpu.is_hopper && columns <= kMaxHopperGemmColumns ? kGemmHopper : kGemm;
  // Each kernel sums in one order, whatever the groups.
  if (batch_invariant) return gpu.is_hopper ? kGemvHopper : kGemv;
  if (!gpu.is_hopper) return num_tokens * top_k <= kMaxGemvSlotsPerExpert * num_experts ? kGemv : kGemm;
  if (num_tokens == 1 && top_k <= kMaxSlotGemvSlots) return kSlotGemvHopper;
  return num_tokens <= kMaxHopperGemvTokens ? kGemvHopper : kGemmHopper;
}

}  // namespace pyops
