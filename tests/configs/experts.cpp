#include "experts/config.h"

using namespace pyops;
using enum ExpertsKernel;

constexpr Gpu kH100{132, true}, kA100{108, false};

// One token with up to four experts, on Hopper.
static_assert(choose_experts(1, 4, 32, 2880, false, kH100) == kSlotGemvHopper);
static_assert(choose_experts(2, 2, 32, 2880, false, kH100) == kGemvHopper);
static_assert(choose_experts(1, 5, 32, 2880, false, kH100) == kGemvHopper);
static_assert(choose_experts(1, 4, 32, 2880, false, kA100) == kGemv);

// A batch-invariant call's sizes decide, and not its tokens.
static_assert(choose_experts(1, 4, 32, 2880, true, kH100) == choose_experts(1 << 20, 4, 32, 2880, true, kH100));
static_assert(choose_experts(1, 4, 32, 4096, true, kH100) == choose_experts(1 << 20, 4, 32, 4096, true, kH100));

// On Hopper, up to 16 tokens, however they crowd. Elsewhere, up to 14 slots an expert.
static_assert(choose_experts(16, 4, 128, 2880, false, kH100) == kGemvHopper);
static_assert(choose_experts(17, 4, 128, 2880, false, kH100) == kGemmHopper);
static_assert(choose_experts(448, 4, 128, 2880, false, kA100) == kGemv);
static_assert(choose_experts(449, 4, 128, 2880, false, kA100) == kGemm);

// Too wide for the GEMVs, and then for the Hopper GEMM.
static_assert(choose_experts(5, 4, 32, 3072, false, kH100) == kGemvHopper);
static_assert(choose_experts(1, 4, 32, 3104, false, kH100) == kGemmHopper);
static_assert(choose_experts(5, 4, 32, 10112, false, kH100) == kGemmHopper);
static_assert(choose_experts(5, 4, 32, 10144, false, kH100) == kGemm);
