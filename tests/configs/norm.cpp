#include "norm/config.h"

using namespace pyops;

// A warp for each 1536 bytes of a row, up to a whole block.
static_assert(norm_warps(2) == 1 && norm_warps(1536) == 1 && norm_warps(1538) == 2);
static_assert(norm_warps(2 * 2880) == 4);
static_assert(norm_warps(49152) == 32 && norm_warps(int64_t{1} << 40) == 32);

// Neither the batch nor the alignment changes the order of the sum.
static_assert(choose_norm(1, 5760, true).num_warps == 4 && choose_norm(8192, 5760, false).num_warps == 4);

static_assert(choose_norm(1, 5760, true).in_registers && !choose_norm(1, 5760, false).in_registers);
static_assert(!choose_norm(1, 5762, true).in_registers);
static_assert(choose_norm(1, 49152, true).in_registers && !choose_norm(1, 49168, true).in_registers);
static_assert(choose_norm(INT32_MAX, 16, true).in_registers && !choose_norm(int64_t{1} << 31, 16, true).in_registers);
