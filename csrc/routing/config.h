// Which kernels route a call, and in what tiles.
#pragma once

#include <bit>

#include "norm/config.h"
#include "routing/routing.h"

namespace pyops {

constexpr int kMaxPlainExperts = 512;
constexpr int kMaxFusedSortTokens = 64;  // Up to here a router sorts too: see sort.cuh.
constexpr int kStepColumns = 32;         // that the tensor cores take at a time
constexpr int kMaxNormHidden = 12288;    // that a block of the split-experts kernel normalises at once
constexpr int kSplitWarps = 16;          // of that block
constexpr int kWarpExperts = 32;         // the narrowest tile of the streaming kernels
constexpr int kMaxCluster = 8;           // blocks

// Plain routing is the top-k of the logits themselves, and a softmax. Any router does that as it ends (select.cuh). For
// anything else it stores its logits, and topk_scored.cu selects.
constexpr bool is_plain(const Routing& r, const Scoring& scoring) {
  return !scoring.is_sigmoid && !scoring.bias && !scoring.has_groups(r) && scoring.scale == 1 &&
         r.num_experts <= kMaxPlainExperts;
}

enum class Router { kStrided, kSplitExperts, kStreaming, kStreamingHopper, kCluster, kNormThenRoute };

// A block, or a cluster, has a tile of `tokens` by `experts` logits.
struct RouterConfig {
  Router kernel;
  int tokens;
  int experts;

  bool operator==(const RouterConfig&) const = default;
};

// The largest tile of each kernel.
constexpr RouterConfig kStridedTile{Router::kStrided, 4, kMaxRoutedExperts};
constexpr RouterConfig kSplitTile{Router::kSplitExperts, 8, 16};
constexpr RouterConfig kStreamingTile{Router::kStreaming, 64, 256};
constexpr RouterConfig kStreamingHopperTile{Router::kStreamingHopper, 64, 128};
constexpr RouterConfig kClusterTile{Router::kCluster, 16, 128};

struct RouterCall {
  int64_t num_tokens;
  int num_experts;
  int64_t hidden;
  bool has_norm;
  bool is_aligned_16_bit;  // Every row is dense, starts on 16 bytes, and is bf16 or fp16.
  bool batch_invariant;
};

constexpr int64_t count_tiles(const RouterCall& call, const RouterConfig& tile) {
  return ceil_div<int64_t>(call.num_tokens, tile.tokens) * ceil_div(call.num_experts, tile.experts);
}

constexpr RouterConfig choose_router(const RouterCall& call, Gpu gpu) {
  const auto [num_tokens, num_experts, hidden, has_norm, is_aligned_16_bit, batch_invariant] = call;
  const bool suits_tensor_cores = is_aligned_16_bit && hidden > 0 && hidden % kStepColumns == 0 && hidden < 1 << 29;
  if (!suits_tensor_cores || (has_norm && hidden > kMaxNormHidden)) return kStridedTile;

  // While each tile has an SM (two, with the norm), the time is a chain of latencies.
  const int row_warps = norm_warps(2 * hidden);
  RouterConfig tile = kSplitTile;
  if (has_norm) tile.tokens = std::min(tile.tokens, kSplitWarps / row_warps);
  if (num_tokens <= kMaxFusedSortTokens || count_tiles(call, tile) <= gpu.num_sms / (has_norm ? 2 : 1)) {
    // A block's time goes with the rows that it loads, and more with those that it normalises. Half the SMs are enough:
    // more would crowd L2, and leave the next kernel nowhere to start.
    tile.tokens = std::min<int64_t>(tile.tokens, num_tokens), tile.experts = std::min(tile.experts, num_experts);
    while (2 * count_tiles(call, tile) <= gpu.num_sms / 2 && tile.experts > 4) {
      int& larger = tile.experts > (has_norm ? 4 : 1) * tile.tokens || tile.tokens == 1 ? tile.experts : tile.tokens;
      larger = ceil_div(larger, 2);
    }
    return tile;
  }

  // Only that kernel sums in one order whatever its tile.
  if (batch_invariant) return has_norm ? RouterConfig{Router::kNormThenRoute} : tile;

  // Beyond that, a fused norm pays only where a cluster keeps the weights in shared memory. Its size is `row_warps`.
  if (has_norm) {
    const bool fits = gpu.is_hopper && num_experts <= kClusterTile.experts && row_warps > 1 && row_warps <= kMaxCluster;
    return fits ? kClusterTile : RouterConfig{Router::kNormThenRoute};
  }

  // Large tiles read L2 least. Halve the longer side while each tile would still have an SM.
  tile = gpu.is_hopper ? kStreamingHopperTile : kStreamingTile;
  tile.experts = std::clamp<int>(std::bit_ceil<unsigned>(num_experts), kWarpExperts, tile.experts);
  while (2 * count_tiles(call, tile) <= gpu.num_sms && (tile.experts > kWarpExperts || tile.tokens > 4))
    (tile.experts > std::max(kWarpExperts, tile.tokens) ? tile.experts : tile.tokens) /= 2;
  return tile;
}

// For logits that the caller has.
struct TopkConfig {
  int lanes;  // of a token
  int logits_per_lane;

  bool operator==(const TopkConfig&) const = default;
};

constexpr TopkConfig choose_topk(const Routing& r, Dtype dtype) {
  static_assert(kMaxPlainExperts == 32 * 16);
  if (r.num_experts <= 32) return {8, 4};
  if (r.num_experts > 128) return {32, 16};
  // Fewer lanes are less work and a longer wait. The sum of up to eight chosen weights has the same bits either way.
  const bool takes_fewer = dtype != Dtype::kFp32 && r.num_tokens > 32 && r.renormalize && r.top_k <= 8;
  return takes_fewer ? TopkConfig{8, 16} : TopkConfig{16, 8};
}

constexpr TopkConfig choose_scored_topk(int num_experts) {
  static_assert(kMaxRoutedExperts == 32 * 32);
  return {32, num_experts > 512 ? 32 : 4 * ceil_div(num_experts, 128)};
}

}  // namespace pyops
