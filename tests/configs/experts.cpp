#include "experts/config.h"

using namespace pyops;
using enum ExpertsKernel;

constexpr Gpu kH100{132, true}, kA100{108, false};

// One token with up to four experts, on Hopper.
static_assert(choose_experts(1, 4, 32, 2880, 2880, false, kH100) == ExpertsConfig{kSlotGemvHopper, kSlotGemvHopper});
static_assert(choose_experts(2, 2, 32, 2880, 2880, false, kH100) == ExpertsConfig{kGemvHopper, kGemvHopper});
static_assert(choose_experts(1, 5, 32, 2880, 2880, false, kH100) == ExpertsConfig{kGemvHopper, kGemvHopper});
static_assert(choose_experts(1, 4, 32, 2880, 2880, false, kA100) == ExpertsConfig{kGemv, kGemv});
static_assert(choose_experts(1, 4, 32, 2880, 3104, false, kH100) == ExpertsConfig{kGemmHopper, kGemmHopper});

// A batch-invariant call's sizes decide, and not its tokens.
static_assert(choose_experts(1, 4, 32, 2880, 2880, true, kH100) ==
              choose_experts(1 << 20, 4, 32, 2880, 2880, true, kH100));
static_assert(choose_experts(1, 4, 32, 4096, 2880, true, kH100) ==
              choose_experts(1 << 20, 4, 32, 4096, 2880, true, kH100));

// Up to 14 slots an expert.
static_assert(choose_experts(112, 4, 32, 2880, 2880, false, kH100) == ExpertsConfig{kGemvHopper, kGemvHopper});
static_assert(choose_experts(113, 4, 32, 2880, 2880, false, kH100) == ExpertsConfig{kGemmHopper, kGemmHopper});
static_assert(choose_experts(448, 4, 128, 2880, 2880, false, kA100) == ExpertsConfig{kGemv, kGemv});
static_assert(choose_experts(449, 4, 128, 2880, 2880, false, kA100) == ExpertsConfig{kGemm, kGemm});

// One projection too wide for the GEMV takes the other with it.
static_assert(choose_experts(5, 4, 32, 3072, 3072, false, kH100) == ExpertsConfig{kGemvHopper, kGemvHopper});
static_assert(choose_experts(5, 4, 32, 3104, 3072, false, kH100) == ExpertsConfig{kGemmHopper, kGemmHopper});
static_assert(choose_experts(5, 4, 32, 3072, 3104, false, kH100) == ExpertsConfig{kGemmHopper, kGemmHopper});

// One too wide for the Hopper GEMM does not.
static_assert(choose_experts(5, 4, 32, 11072, 11104, false, kH100) == ExpertsConfig{kGemmHopper, kGemm});
static_assert(choose_experts(5, 4, 32, 11104, 11072, false, kH100) == ExpertsConfig{kGemm, kGemmHopper});
