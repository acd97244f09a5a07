// Chooses the kernels for an attention call. The host knows shapes but no lengths, so every choice here is about speed
// alone: each kernel is right for any lengths.
#pragma once

#include <algorithm>
#include <numeric>

#include "attention/attention.h"
#include "common/config.h"
#include "common/counters.h"

namespace pyops {

constexpr int kMaxUnsplitKeys = 512;  // in a decode
constexpr int kUnitKeys = 128;        // the grain in which split-KV divides keys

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
  bool prefetches;      // the keys that it guesses, while the kernel before it ends
};

constexpr DecodeConfig choose_decode(const AttentionParams& p, int max_q_len, Gpu gpu) {
  const int max_rows = max_q_len * p.group_size.value, max_keys = max_visible_keys(p, max_q_len);
  // With more, memory is busy anyway, and the guesses only delay the blocks.
  const bool prefetches = p.page_table && p.batch <= 4 && max_keys <= 4096;
  const auto with = [&](SplitKv split) {
    const int rows = p.tree ? std::max(max_rows, 32) : max_rows;  // blocks of 8 rows know no trees
    const DecodeTiling tiling = decode_tiling(p.cache.head_dim, p.cache.is_fp8, rows, split);
    return DecodeConfig{max_q_len, max_keys,  tiling, ceil_div(max_rows, tiling.rows) * p.cache.num_heads,
                        p.batch,   prefetches};
  };
  const int num_sms = std::min(gpu.num_sms, kNumCounters / 2);  // a block needs a counter
  const bool units_fit = int64_t{p.batch} * (max_keys / kUnitKeys + 1) <= kMaxLength;
  DecodeConfig config = with(SplitKv::kFewTiles);
  // Split-KV needs enough keys to pay for its merge, and room for every head tile in one wave.
  if (max_keys <= kMaxUnsplitKeys || config.num_head_tiles > num_sms || !units_fit) return with(SplitKv::kOff);
  if (int64_t{p.batch} * config.num_head_tiles * (max_rows <= 8 ? 1 : 8) > num_sms) config = with(SplitKv::kManyTiles);

  // Memory is the limit, so a few blocks fewer cost nothing, and can spare sequences of one length their splits.
  const int most = config.tiling.blocks_per_sm * num_sms / config.num_head_tiles;
  int even = most;
  while (p.batch % even != 0 && even % p.batch != 0) --even;
  config.blocks_per_tile = even * 8 >= most * 7 ? even : most;
  return config;
}

constexpr int kHopperTileRows = 192;
constexpr int kPortableStepKeys = 48;  // three steps cover what a tile sees through a window of 128
constexpr int portable_tile_rows(int head_dim) { return 8192 / head_dim; }

// Batch invariance fixes where a softmax starts afresh, whether or not blocks then share the tile.
constexpr int kSegmentKeys = 2048;

constexpr int kMaxSplits = 1056;  // in a prefill: eight waves on an H100. It bounds the scratch memory.
static_assert(kMaxSplits * 2 / 3 < kNumCounters, "a tile that is split needs a counter");

// The least keys in a prefill's split. The kernel calls this, with the keys of all its tiles and of the longest.
// The splits make a whole number of waves. More waves waste less of the last one, and cost more merges, so it takes the
// fewest that cut the longest tile in eight, and fewer still for little work.
constexpr int choose_split_keys(float total, int longest, int num_blocks) {
  const float share = total / num_blocks;
  int waves = 1;
  while ((waves + 1) * num_blocks <= kMaxSplits && 1.f * waves * longest < 8 * share &&
         (waves + 1) * (waves + 1) * 640 <= share)
    ++waves;
  return static_cast<int>(std::clamp(share / waves + 0.5f, 384.f, 2e9f));
}

struct PrefillSteps {
  int keys;
  int seen;  // by a warpgroup. If they are fewer, a tile is a single step.

  bool operator==(const PrefillSteps&) const = default;
};

struct PrefillConfig {
  int num_blocks;  // 0 for no launch
  int rows;
  PrefillSteps steps;
  int saved_per_head;  // room for splits' states, in eights of rows; 0 if no tile can be long
  bool is_hopper;
  bool has_segments;
  bool small_tiles_last;
};

// Whether keys can be so many that splitting them, or a second launch, may pay.
constexpr bool may_be_long(const AttentionParams& p) { return max_visible_keys(p, 1) > 1024; }

// FP8 needs three stages, one to widen, and so shorter steps at head dim 128.
constexpr int hopper_step_keys(int head_dim, bool is_fp8) { return head_dim == 64 ? 128 : is_fp8 ? 64 : 96; }

// The most keys that a run of rows sees. It starts on a multiple of its size, which may be in the middle of a token.
constexpr int max_keys_of_rows(const AttentionParams& p, int rows) {
  const int group = p.group_size.value;
  return max_visible_keys(p, ceil_div(rows + group - std::gcd(rows, group), group));
}

constexpr PrefillSteps choose_hopper_steps(const AttentionParams& p) {
  const int usual = hopper_step_keys(p.cache.head_dim, p.cache.is_fp8);
  if (p.cache.head_dim == 128 || p.batch_invariant || may_be_long(p)) return {usual, usual};

  // One step can cover a window of 64 or of 128. A warpgroup then starts at the multiple of 8 before its own first key.
  const int keys = max_keys_of_rows(p, kHopperTileRows);
  const auto fits = [&](int step) { return keys <= step && max_keys_of_rows(p, 64) + 7 <= step - 16 && !p.tree; };
  if (fits(96)) return {96, 80};
  // Steps of 160 keys cost a tenth more for each than those of 128.
  if (ceil_div(keys, 160) * 176 >= ceil_div(keys, 128) * 128) return {usual, usual};
  return {160, fits(160) ? 144 : 160};
}

constexpr PrefillConfig choose_prefill(const AttentionParams& p, Gpu gpu) {
  PrefillConfig config{.rows = portable_tile_rows(p.cache.head_dim), .steps = {kPortableStepKeys, kPortableStepKeys}};
  if (gpu.is_hopper) config = {.rows = kHopperTileRows, .steps = choose_hopper_steps(p), .is_hopper = true};

  // Only the window may decide on segments: the table's width must not change a bit. A narrow one has a single segment.
  config.has_segments = p.batch_invariant && p.window > kSegmentKeys && may_be_long(p);
  const int all_rows = p.num_tokens * p.group_size.value, max_rows = p.max_q_len * p.group_size.value;
  if (p.batch_invariant ? config.has_segments : may_be_long(p)) {
    const int split_rows = p.batch_invariant ? config.rows : std::min(max_rows, config.rows);
    config.saved_per_head = kMaxSplits * ceil_div(split_rows, 8) / p.cache.num_heads;
  }

  const int wave = std::min(gpu.num_sms * (gpu.is_hopper ? 1 : 2), kMaxSplits);
  const int64_t tiles =
      std::min<int64_t>(all_rows / config.rows + p.batch, int64_t{ceil_div(max_rows, config.rows)} * p.batch);
  config.num_blocks = config.saved_per_head ? wave : std::clamp<int64_t>(tiles * p.cache.num_heads, 1, wave);
  // That takes one more walk through the batch, and a large batch has so many tiles that their order hardly matters.
  config.small_tiles_last = max_rows > config.rows && p.q_offsets && p.batch > 1 && p.batch <= 256;
  return config;
}

struct AttentionConfig {
  DecodeConfig decode;
  PrefillConfig prefill;  // for the sequences that decode leaves
};

constexpr AttentionConfig choose_attention(const AttentionParams& p, Gpu gpu) {
  // Decode and prefill add in different orders.
  if (p.batch_invariant || p.batch == 0) return {.prefill = choose_prefill(p, gpu)};

  // On few keys decode's latency is the lower, for as long as its tiles make one wave.
  const int max_rows = p.max_q_len * p.group_size.value;
  const bool is_short = max_visible_keys(p, p.max_q_len) <= kMaxUnsplitKeys;
  const int64_t decode_tiles = int64_t{ceil_div(max_rows, 32)} * p.batch * p.cache.num_heads;
  const bool is_small = p.max_q_len == 1 || max_rows <= (gpu.is_hopper ? 32 : 64);
  if (is_short ? is_small || decode_tiles <= 2 * gpu.num_sms : is_small && !p.tree)
    return {.decode = choose_decode(p, p.max_q_len, gpu)};

  // Hopper prefill reads a 16-bit cache as fast as decode does. Otherwise, decode takes the sequences that it is faster
  // at.
  AttentionConfig config{.prefill = choose_prefill(p, gpu)};
  const int short_q_len = std::max(1, (gpu.is_hopper ? 8 : 32) / p.group_size.value);
  const int64_t shortest_q_len = p.num_tokens - int64_t{p.batch - 1} * p.max_q_len;  // if no row is padding
  if ((!gpu.is_hopper || p.cache.is_fp8) && !p.tree && may_be_long(p) && shortest_q_len <= short_q_len)
    config.decode = choose_decode(p, short_q_len, gpu);
  return config;
}

}  // namespace pyops
