#pragma once

#include <cstdint>

#include "common/runtime.h"

namespace pyops {

constexpr int kNumCounters = 1024;

// Finds kNumCounters zeroed words of device memory for the blocks of a kernel to count with. The kernel must leave
// them zero. No work that could run at the same time gets the same ones: each eager stream has its own, and so does
// each stream of each graph, since graphs captured on one stream may be replayed on several.
Status find_counters(Stream stream, uint32_t** counters);

}  // namespace pyops
