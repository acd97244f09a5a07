// How a dense GEMV is divided among blocks.
#pragma once

#include <algorithm>

#include "common/config.h"

namespace pyops {

constexpr int kGemvWarps = 8;
constexpr int kGemvPairs = 8;       // of rows, in a tile
constexpr int kGemvTokens = 16;     // likewise
constexpr int kGemvRunBytes = 128;  // of a row, in a stage. Memory is a sixth slower in shorter runs.
constexpr int kGemvStageBytes = 2 * kGemvPairs * kGemvRunBytes;
constexpr int kMaxGemvStages = 8;  // of a warp
constexpr int kMaxTallTokens = 8;  // with which two blocks fit on an SM
constexpr int kMaxGridRows = 65535;

struct GemvConfig {
  int tokens;      // of a block
  int row_blocks;  // that share them
  int stages;

  bool operator==(const GemvConfig&) const = default;
};

// A block has `room` bytes of shared memory for stages, and for tokens of `token_bytes` each.
constexpr GemvConfig choose_gemv(int num_tokens, int num_rows, int token_bytes, bool is_fp8, int room, Gpu gpu) {
  constexpr int kLayerBytes = kGemvWarps * kGemvStageBytes;  // one stage of every warp
  const int token_blocks = ceil_div(num_tokens, std::min(kGemvTokens, (room - 2 * kLayerBytes) / token_bytes));
  const int tokens = ceil_div(num_tokens, token_blocks), num_tiles = ceil_div(num_rows, 2 * kGemvPairs);
  const int stages = std::min(kMaxGemvStages, (room - tokens * token_bytes) / kLayerBytes);
  const int groups = std::min(token_blocks, 8);  // that run at once
  // A short kernel takes the fewest SMs that lengthen no block's share, and leaves the rest to its neighbours.
  if (int64_t{num_tiles} * token_blocks <= 4 * gpu.num_sms)
    return {tokens, ceil_div(num_tiles, ceil_div(num_tiles * groups, sms_of_short_kernel(gpu))), stages};
  if (num_tokens > kMaxTallTokens) return {tokens, std::clamp(gpu.num_sms / groups, 1, num_tiles), stages};
  // Small blocks read a tall matrix in order, and end together. A tile for each token pays for loading the tokens.
  return {tokens, std::min(ceil_div(num_tiles, std::max(tokens, is_fp8 ? 2 : 1)), kMaxGridRows), 2};
}

}  // namespace pyops
