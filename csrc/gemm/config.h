// How a dense GEMV is divided among blocks.
#pragma once

#include "norm/config.h"

namespace pyops {

constexpr int kGemvPairs = 8;    // of rows, in a tile
constexpr int kGemvTokens = 16;  // likewise

struct GemvConfig {
  int tokens;      // of a block
  int row_blocks;  // that share them

  bool operator==(const GemvConfig&) const = default;
};

// A block has room for `max_tokens`. One block fills an SM, so it loads its tokens once for as many rows as may be.
constexpr GemvConfig choose_gemv(int num_tokens, int num_rows, int max_tokens, Gpu gpu) {
  const int token_blocks = ceil_div(num_tokens, std::min(kGemvTokens, max_tokens));
  const int row_blocks = ceil_div(num_rows, 2 * kGemvPairs);
  return {ceil_div(num_tokens, token_blocks), std::clamp(gpu.num_sms / std::min(token_blocks, 8), 1, row_blocks)};
}

}  // namespace pyops
