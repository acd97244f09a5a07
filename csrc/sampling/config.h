#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "common/config.h"

namespace pyops {

constexpr int kDrawBlocksPerSm = 2;
constexpr int kMaxDrawCluster = 8;

// How many blocks share the search for a row's thresholds: as many as one wave allows. No result depends on it.
constexpr unsigned choose_draw_cluster(int64_t num_rows, Gpu gpu) {
  if (!gpu.is_hopper) return 1;
  return std::bit_floor<unsigned>(std::clamp<int64_t>(kDrawBlocksPerSm * gpu.num_sms / num_rows, 1, kMaxDrawCluster));
}

}  // namespace pyops
