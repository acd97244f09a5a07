#include "gemm/config.h"

using namespace pyops;

constexpr Gpu kH100{132, true}, kAda{128, false};
constexpr int kHopperRoom = 210 * 1024, kAdaRoom = 83 * 1024;

// GPT-OSS's QKV and output projections: three tiles to a block, and two.
static_assert(choose_gemv(1, 5120, 5760, false, kHopperRoom, kH100) == GemvConfig{1, 107, 8});
static_assert(choose_gemv(1, 2880, 8192, true, kHopperRoom, kH100) == GemvConfig{1, 90, 8});

// Tokens take the stages' room, and then more blocks, which share them evenly.
static_assert(choose_gemv(16, 2880, 8192, false, kHopperRoom, kH100) == GemvConfig{16, 90, 5});
static_assert(choose_gemv(17, 2880, 8192, false, kHopperRoom, kH100) == GemvConfig{9, 60, 8});
static_assert(choose_gemv(16, 2880, 8192, false, kAdaRoom, kAda) == GemvConfig{6, 42, 2});
static_assert(choose_gemv(1, 40, 32768, false, kAdaRoom, kAda) == GemvConfig{1, 3, 3});

// The vocabulary: small blocks up to 8 tokens, and then one to an SM.
static_assert(choose_gemv(1, 201088, 5760, false, kHopperRoom, kH100) == GemvConfig{1, 12568, 2});
static_assert(choose_gemv(1, 201088, 5760, true, kHopperRoom, kH100) == GemvConfig{1, 6284, 2});
static_assert(choose_gemv(8, 201088, 5760, false, kHopperRoom, kH100) == GemvConfig{8, 1571, 2});
static_assert(choose_gemv(9, 201088, 5760, false, kHopperRoom, kH100) == GemvConfig{9, 132, 8});

// The largest sizes still give a grid.
static_assert(choose_gemv(1, 1 << 29, 32, false, kHopperRoom, kH100).row_blocks == kMaxGridRows);
static_assert(choose_gemv(1 << 29, 201088, 5760, false, kHopperRoom, kH100).row_blocks == 16);
