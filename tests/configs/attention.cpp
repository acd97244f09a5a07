#include "attention/config.h"

using namespace pyops;

constexpr Gpu kH100{132, true}, kA100{108, false};

// GPT-OSS's heads, unless a case says otherwise.
struct Call {
  int batch = 1, q_len = 1, keys = 4096, window = kMaxLength, kv_heads = 8, group = 8, head_dim = 64;
  int tokens = batch * q_len;
  bool fp8 = false, invariant = false;
};

constexpr AttentionConfig choose(Call call, Gpu gpu = kH100) {
  AttentionParams p{};
  p.batch = call.batch, p.max_q_len = call.q_len, p.num_tokens = call.tokens;
  p.kv_capacity = call.keys, p.window = call.window, p.batch_invariant = call.invariant;
  p.group_size.value = call.group;
  p.cache.num_heads = call.kv_heads, p.cache.head_dim = call.head_dim, p.cache.is_fp8 = call.fp8;
  return choose_attention(p, gpu);
}

constexpr bool only_decodes(Call call) { return choose(call).decode.max_q_len == call.q_len && !choose(call).prefills; }
constexpr bool only_prefills(Call call) { return choose(call).decode.max_q_len == 0 && choose(call).prefills; }
constexpr DecodeTiling tiling(Call call) { return choose(call).decode.tiling; }

// Decode takes single queries, up to 64 rows, and what would leave three quarters of the SMs idle on many keys.
static_assert(only_decodes({.batch = 64, .group = 128}));
static_assert(only_decodes({.batch = 64, .q_len = 8}) && only_prefills({.batch = 64, .q_len = 9}));
static_assert(only_decodes({.q_len = 96}) && only_prefills({.q_len = 97}));
static_assert(only_decodes({.q_len = 96, .keys = 1025}) && only_prefills({.q_len = 96, .keys = 1024}));

// Beside a prefill it takes sequences of up to 32 rows, if there can be one and its keys can be many.
static_assert(choose({.batch = 2, .q_len = 500, .tokens = 504}).decode.max_q_len == 4);
static_assert(choose({.batch = 2, .q_len = 500, .tokens = 504}).prefills);
static_assert(only_prefills({.batch = 2, .q_len = 500, .tokens = 505}));
static_assert(only_prefills({.batch = 2, .q_len = 500, .window = 128, .tokens = 504}));

// Prefill's kernel and step.
static_assert(choose({.q_len = 4096}).hopper_step_keys == 128);
static_assert(choose({.q_len = 4096, .window = 128}).hopper_step_keys == 160);
static_assert(choose({.q_len = 4096, .head_dim = 128}).hopper_step_keys == 64);
static_assert(choose({.q_len = 4096, .fp8 = true}).hopper_step_keys == 0);
static_assert(choose({.q_len = 4096}, kA100).hopper_step_keys == 0);
static_assert(only_prefills({.invariant = true}) && choose({.q_len = 4096, .invariant = true}).hopper_step_keys == 0);
static_assert(only_prefills({.batch = 0, .tokens = 3}) && choose({.batch = 0, .tokens = 3}).hopper_step_keys == 0);

// Split-KV needs over 512 keys, an SM for each column, and a count of units that fits an int.
static_assert(tiling({.keys = 512}).blocks_per_sm == 0 && tiling({.keys = 513}).blocks_per_sm == 1);
static_assert(tiling({.window = 128}).blocks_per_sm == 0);
static_assert(tiling({.kv_heads = 132}).blocks_per_sm == 1 && tiling({.kv_heads = 133}).blocks_per_sm == 0);
static_assert(tiling({.batch = 127, .keys = kMaxLength}).blocks_per_sm == 2);
static_assert(tiling({.batch = 128, .keys = kMaxLength}).blocks_per_sm == 0);

// Decode's rows. 64 need split-KV and a head dim of 64.
static_assert(tiling({}).rows == 8 && tiling({.group = 9}).rows == 32);
static_assert(tiling({.q_len = 4}).rows == 32 && tiling({.q_len = 5}).rows == 64);
static_assert(tiling({.q_len = 5, .keys = 512}).rows == 32 && tiling({.q_len = 5, .head_dim = 128}).rows == 32);

// Many tiles get two blocks on an SM.
static_assert(tiling({.batch = 16}).blocks_per_sm == 1 && tiling({.batch = 17}).blocks_per_sm == 2);
static_assert(tiling({.batch = 2, .q_len = 4}).blocks_per_sm == 1 &&
              tiling({.batch = 3, .q_len = 4}).blocks_per_sm == 2);
static_assert(tiling({.batch = 17, .fp8 = true}).blocks_per_sm == 1 && tiling({.batch = 17, .fp8 = true}).warps == 8);

// A head tile gives up at most an eighth of its blocks to divide the batch evenly. Unsplit, it has one a sequence.
static_assert(choose({.batch = 64}).decode.blocks_per_tile == 32 && choose({.batch = 17}).decode.blocks_per_tile == 33);
static_assert(choose({.batch = 50, .keys = 512}).decode.blocks_per_tile == 50);
