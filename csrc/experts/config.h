// Which kernels multiply a call's two projections.
#pragma once

#include "common/config.h"

namespace pyops {

constexpr int kMaxSlotGemvSlots = 4;          // of its one token
constexpr int kMaxGemvSlotsPerExpert = 14;    // on average; up to here, most experts have one group of 16
constexpr int kMaxGemvColumns = 3072;         // whose inputs a block holds in its registers
constexpr int kMaxHopperGemmColumns = 11072;  // whose scales leave shared memory for three stages

enum class ExpertsKernel { kSlotGemvHopper, kGemv, kGemvHopper, kGemm, kGemmHopper };

// The two lay out the activations differently, so both are GEMVs or both are GEMMs.
struct ExpertsConfig {
  ExpertsKernel gate_up;
  ExpertsKernel down;

  bool operator==(const ExpertsConfig&) const = default;
};

// The projections have `hidden` and `width` columns.
constexpr ExpertsConfig choose_experts(int num_tokens, int top_k, int num_experts, int hidden, int width,
                                       bool batch_invariant, Gpu gpu) {
  using enum ExpertsKernel;
  const bool is_narrow = hidden <= kMaxGemvColumns && width <= kMaxGemvColumns;
  if (gpu.is_hopper && is_narrow && num_tokens == 1 && top_k <= kMaxSlotGemvSlots && !batch_invariant)
    return {kSlotGemvHopper, kSlotGemvHopper};
  // Each kernel sums in one order, whatever the groups.
  const bool is_gemv = is_narrow && (batch_invariant || num_tokens * top_k <= kMaxGemvSlotsPerExpert * num_experts);
  const auto choose = [&](int columns) {
    if (is_gemv) return gpu.is_hopper ? kGemvHopper : kGemv;
    return gpu.is_hopper && columns <= kMaxHopperGemmColumns ? kGemmHopper : kGemm;
  };
  return {choose(hidden), choose(width)};
}

}  // namespace pyops
