// Chooses the kernels for an attention call. The host knows shapes but no lengths, so every choice here is about speed
// alone: each kernel is right for any lengths.
#pragma once

#include <algorithm>

#include "attention/attention.h"
#include "common/config.h"
#include "common/counters.h"

namespace pyops {

constexpr int kHopperTileRows = 192;
constexpr int kUnitKeys = 128;  // the grain in which split-KV divides keys

// The most keys that `num_queries` neighbouring queries can see between them.
constexpr int max_visible_keys(const AttentionParams& p, int num_queries) {
  return std::min(p.kv_capacity, p.window + num_queries - 1);
}

// With few tiles the blocks of several SMs share each; with many, a block changes sequence as it goes.
enum class SplitKv { kOff, kFewTiles, kManyTiles };

struct DecodeTiling {
  int rows, warps, step_keys, stages;
  int blocks_per_sm = 0;  // of the grid under split-KV; 0 without it
  // The blocks that an SM has room for: twice blocks_per_sm, so that the next launch's can wait beside these, or else
  // just as many. Anything between would let them start unevenly spread, and stay so.
  int occupancy = 1;

  bool operator==(const DecodeTiling&) const = default;
};

// About 64 KB of stages on an SM keep memory busy; more only lengthens its queues. With two blocks on an SM, one loads
// while the other changes sequence. With one, a sequence has half as many splits to merge.
constexpr DecodeTiling decode_tiling(int head_dim, bool is_fp8, int max_rows, SplitKv split) {
  const bool few_tiles = split == SplitKv::kFewTiles;
  if (max_rows <= 8) {
    const int keys = 2048 / head_dim;
    if (split == SplitKv::kOff) return {8, 4, keys, 2};
    if (is_fp8) return {8, 8, keys, 2, 1, 2};  // twice the warps, to widen twice the values
    return few_tiles ? DecodeTiling{8, 4, keys, 2, 1, 2} : DecodeTiling{8, 4, keys, 1, 2, 4};
  }
  // 144 keys cover a window of 128: in one step, unless widening needs the registers.
  if (split == SplitKv::kOff) return {32, 4, is_fp8 ? 48 : 144, is_fp8 ? 3 : 1};
  if (head_dim == 64 && max_rows > 32) return {64, 4, 128, 2, few_tiles ? 1 : 2, 2};
  if (head_dim == 64 && !few_tiles) return {32, 4, 64, is_fp8 ? 4 : 2, 2, 4};
  return {32, 4, 8192 / head_dim, is_fp8 ? 4 : 2, 1, 2};
}

struct DecodeConfig {
  int max_q_len;  // it serves the sequences of up to this many queries; 0 for no launch
  int max_keys;
  DecodeTiling tiling;
  int num_head_tiles;   // a sequence's tiles of rows, times KV heads
  int blocks_per_tile;  // in each of those
};

constexpr DecodeConfig choose_decode(const AttentionParams& p, int max_q_len, Gpu gpu) {
  const int max_rows = max_q_len * p.group_size.value, max_keys = max_visible_keys(p, max_q_len);
  const auto with = [&](SplitKv split) {
    const DecodeTiling tiling = decode_tiling(p.cache.head_dim, p.cache.is_fp8, max_rows, split);
    return DecodeConfig{max_q_len, max_keys, tiling, ceil_div(max_rows, tiling.rows) * p.cache.num_heads, p.batch};
  };
  const int num_sms = std::min(gpu.num_sms, kNumCounters / 2);  // a block needs a counter
  const bool units_fit = int64_t{p.batch} * (max_keys / kUnitKeys + 1) <= kMaxLength;
  DecodeConfig config = with(SplitKv::kFewTiles);
  // Split-KV needs enough keys to pay for its merge, and room for every head tile in one wave.
  if (max_keys <= 512 || config.num_head_tiles > num_sms || !units_fit) return with(SplitKv::kOff);
  if (int64_t{p.batch} * config.num_head_tiles * (max_rows <= 8 ? 1 : 8) > num_sms) config = with(SplitKv::kManyTiles);

  // Memory is the limit, so a few blocks fewer cost nothing, and can spare sequences of one length their splits.
  const int most = config.tiling.blocks_per_sm * num_sms / config.num_head_tiles;
  int even = most;
  while (p.batch % even != 0 && even % p.batch != 0) --even;
  config.blocks_per_tile = even * 8 >= most * 7 ? even : most;
  return config;
}

struct AttentionConfig {
  DecodeConfig decode;
  bool prefills;         // the sequences that decode leaves
  int hopper_step_keys;  // 0 for the portable prefill kernel
};

constexpr AttentionConfig choose_attention(const AttentionParams& p, Gpu gpu) {
  // One kernel that never splits keys sums every query in one order.
  if (p.batch_invariant || p.batch == 0) return {.prefills = true};

  const int max_rows = p.max_q_len * p.group_size.value;
  const bool may_be_long = max_visible_keys(p, 1) > 1024;  // or split-KV cannot pay for a second launch
  const int64_t prefill_tiles = int64_t{ceil_div(max_rows, kHopperTileRows)} * p.batch * p.cache.num_heads;
  // Too few rows to fill a prefill tile, or too few tiles to fill the GPU.
  if (p.max_q_len == 1 || max_rows <= 64 || (may_be_long && prefill_tiles * 4 <= gpu.num_sms)) {
    return {.decode = choose_decode(p, p.max_q_len, gpu)};
  }

  AttentionConfig config{.prefills = true};
  // Beside prefills, decode takes the sequences that fit one of its tiles.
  const int short_q_len = std::max(1, 32 / p.group_size.value);
  const int64_t shortest_q_len = p.num_tokens - int64_t{p.batch - 1} * p.max_q_len;  // if no row is padding
  if (may_be_long && shortest_q_len <= short_q_len) config.decode = choose_decode(p, short_q_len, gpu);

  // Steps of 160 keys cost a tenth more for each, but fit some windows much better: one covers a window of 128.
  const int keys = max_visible_keys(p, ceil_div(kHopperTileRows, p.group_size.value));
  const bool wide_steps_fit = ceil_div(keys, 160) * 176 < ceil_div(keys, 128) * 128;
  const int step_keys = p.cache.head_dim == 128 ? 64 : wide_steps_fit ? 160 : 128;
  if (gpu.is_hopper && !p.cache.is_fp8) config.hopper_step_keys = step_keys;
  return config;
}

}  // namespace pyops
