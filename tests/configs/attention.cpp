#include "attention/config.h"

using namespace pyops;

constexpr Gpu kH100{132, true}, kA100{108, false};

// GPT-OSS's heads, unless a case says otherwise.
struct Call {
  int batch = 1, q_len = 1, keys = 4096, window = kMaxLength, kv_heads = 8, group = 8, head_dim = 64;
  int tokens = batch * q_len;
  bool fp8 = false, invariant = false, tree = false, paged = true;
};

constexpr AttentionConfig choose(Call call, Gpu gpu = kH100) {
  AttentionParams p{};
  p.batch = call.batch, p.max_q_len = call.q_len, p.num_tokens = call.tokens;
  p.kv_capacity = call.keys, p.window = call.window, p.batch_invariant = call.invariant;
  p.q_offsets.data = "", p.page_table.data = call.paged ? "" : nullptr, p.tree.data = call.tree ? "" : nullptr;
  p.group_size.value = call.group;
  p.cache.num_heads = call.kv_heads, p.cache.head_dim = call.head_dim, p.cache.is_fp8 = call.fp8;
  return choose_attention(p, gpu);
}

constexpr PrefillConfig prefill(Call call, Gpu gpu = kH100) { return choose(call, gpu).prefill; }
constexpr bool only_decodes(Call call) {
  return choose(call).decode.max_q_len == call.q_len && !prefill(call).num_blocks;
}
constexpr bool only_prefills(Call call) { return choose(call).decode.max_q_len == 0 && prefill(call).num_blocks; }
constexpr DecodeTiling tiling(Call call) { return choose(call).decode.tiling; }

// Decode takes single queries and up to 32 rows, and on few keys whatever makes one wave.
static_assert(only_decodes({.batch = 64, .group = 128}));
static_assert(only_decodes({.batch = 64, .q_len = 4}) && only_prefills({.q_len = 5}));
static_assert(only_decodes({.q_len = 132, .keys = 512}) && only_prefills({.q_len = 133, .keys = 512}));
static_assert(only_prefills({.q_len = 5, .keys = 513}) && only_decodes({.batch = 500, .q_len = 4, .window = 128}));
static_assert(only_prefills({.invariant = true}) && only_prefills({.batch = 0, .tokens = 3}));

// Only its unsplit blocks of 32 rows know trees.
static_assert(only_prefills({.keys = 513, .tree = true}));
static_assert(tiling({.keys = 512, .tree = true}) == tiling({.q_len = 4, .keys = 512}));

// Beside a prefill it takes sequences of up to 8 rows in FP8, or 32 without Hopper, if one can be there and be long.
constexpr Call kMixed{.batch = 2, .q_len = 500, .tokens = 501};
static_assert(only_prefills(kMixed) && choose(kMixed, kA100).decode.max_q_len == 4 &&
              prefill(kMixed, kA100).num_blocks);
static_assert(choose({.batch = 2, .q_len = 500, .group = 2, .tokens = 504, .fp8 = true}).decode.max_q_len == 4);
static_assert(only_prefills({.batch = 2, .q_len = 500, .tokens = 502, .fp8 = true}));
static_assert(only_prefills({.batch = 2, .q_len = 500, .keys = 1024, .tokens = 501, .fp8 = true}));
static_assert(only_prefills({.batch = 2, .q_len = 50, .tokens = 51, .fp8 = true, .tree = true}));

// Prefill's kernel and step. Batch invariance needs one step for all shapes.
static_assert(prefill({.q_len = 4096}).steps.keys == 128 && prefill({.q_len = 4096, .fp8 = true}).is_hopper);
static_assert(prefill({.q_len = 4096, .window = 128}).steps.keys == 160);
static_assert(prefill({.q_len = 4096, .window = 130}).steps.seen == 144 &&
              prefill({.q_len = 4096, .window = 131}).steps.seen == 160);
static_assert(prefill({.q_len = 4096, .window = 66}).steps == PrefillSteps{96, 80});
static_assert(prefill({.q_len = 4096, .window = 67}).steps == PrefillSteps{128, 128});
static_assert(prefill({.batch = 9, .q_len = 64, .window = 128, .tree = true}).steps.seen == 160);
static_assert(prefill({.q_len = 4096, .window = 128, .invariant = true}).steps.keys == 128);
static_assert(prefill({.q_len = 4096, .head_dim = 128}).steps.keys == 96);
static_assert(prefill({.q_len = 4096, .head_dim = 128, .fp8 = true}).steps.keys == 64);
static_assert(prefill({.q_len = 4096}, kA100).steps.keys == 48 && prefill({.q_len = 4096}, kA100).num_blocks == 216);

// It can split on over 1024 keys, and then needs a block on each SM. Under batch invariance only the window has a say.
static_assert(prefill({.q_len = 24, .keys = 1024}).saved_per_head == 0 &&
              prefill({.q_len = 24, .keys = 1024}).num_blocks == 8);
static_assert(prefill({.q_len = 24, .keys = 1025}).saved_per_head > 0 &&
              prefill({.q_len = 24, .keys = 1025}).num_blocks == 132);
static_assert(prefill({.window = 2049, .invariant = true}).has_segments && !prefill({.q_len = 24}).has_segments);
static_assert(prefill({.window = 2048, .invariant = true}).saved_per_head == 0);
static_assert(prefill({.batch = 256, .q_len = 25}).small_tiles_last &&
              !prefill({.batch = 257, .q_len = 25}).small_tiles_last);
static_assert(!prefill({.batch = 2, .q_len = 24}).small_tiles_last);

// The splits of equal tiles: one wave of few, several waves of more, and none of very many or of short ones.
constexpr int splits(int tiles, int keys) { return keys / choose_split_keys(1.f * tiles * keys, keys, 132); }
static_assert(splits(8, 32768) == 16 && splits(70, 32768) == 9 && splits(500, 32768) == 2 && splits(529, 32768) == 1);
static_assert(splits(8, 767) == 1 && splits(8, 768) == 2 && splits(344, 1024) == 0);

// Decode guesses its keys for up to 4 paged sequences of up to 4096.
static_assert(choose({.batch = 4}).decode.prefetches && !choose({.batch = 5}).decode.prefetches);
static_assert(!choose({.keys = 4097}).decode.prefetches && choose({.keys = 4097, .window = 128}).decode.prefetches);
static_assert(!choose({.paged = false}).decode.prefetches);

// Split-KV needs over 512 keys, an SM for each column, and a count of units that fits an int.
static_assert(tiling({.keys = 512}).blocks_per_sm == 0 && tiling({.keys = 513}).blocks_per_sm == 1);
static_assert(tiling({.window = 128}).blocks_per_sm == 0);
static_assert(tiling({.kv_heads = 132}).blocks_per_sm == 1 && tiling({.kv_heads = 133}).blocks_per_sm == 0);
static_assert(tiling({.batch = 127, .keys = kMaxLength}).blocks_per_sm == 2);
static_assert(tiling({.batch = 128, .keys = kMaxLength}).blocks_per_sm == 0);

// Decode's rows. Without Hopper it takes up to 64, in one tile under split-KV at a head dim of 64.
static_assert(choose({.q_len = 8}, kA100).decode.tiling.rows == 64 &&
              choose({.q_len = 9}, kA100).decode.max_q_len == 0);
static_assert(choose({.q_len = 8, .head_dim = 128}, kA100).decode.tiling.rows == 32);
static_assert(tiling({}).rows == 8 && tiling({.group = 9}).rows == 32 && tiling({.q_len = 5, .keys = 512}).rows == 32);

// Many tiles get two blocks on an SM.
static_assert(tiling({.batch = 16}).blocks_per_sm == 1 && tiling({.batch = 17}).blocks_per_sm == 2);
static_assert(tiling({.batch = 2, .q_len = 4}).blocks_per_sm == 1 &&
              tiling({.batch = 3, .q_len = 4}).blocks_per_sm == 2);
static_assert(tiling({.batch = 17, .fp8 = true}).blocks_per_sm == 1 && tiling({.batch = 17, .fp8 = true}).warps == 8);

// A head tile gives up at most an eighth of its blocks to divide the batch evenly. Unsplit, it has one a sequence.
static_assert(choose({.batch = 64}).decode.blocks_per_tile == 32 && choose({.batch = 17}).decode.blocks_per_tile == 33);
static_assert(choose({.batch = 50, .keys = 512}).decode.blocks_per_tile == 50);
