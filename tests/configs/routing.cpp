#include "routing/config.h"

using namespace pyops;
using enum Router;

constexpr Gpu kH100{132, true}, kA100{108, false};

constexpr RouterConfig route(int64_t tokens, int experts, int64_t hidden = 2880, Gpu gpu = kH100) {
  return choose_router({tokens, experts, hidden, false, true}, gpu);
}

constexpr RouterConfig add_norm_route(int64_t tokens, int experts, int64_t hidden = 2880, Gpu gpu = kH100) {
  return choose_router({tokens, experts, hidden, true, true}, gpu);
}

// What the tensor cores cannot take.
static_assert(choose_router({1, 32, 2880, false, false}, kH100).kernel == kStrided);
static_assert(route(1, 32, 0).kernel == kStrided && route(1, 32, 2888).kernel == kStrided);
static_assert(route(1, 32, (1 << 29) - 32).kernel == kSplitExperts && route(1, 32, 1 << 29).kernel == kStrided);
static_assert(add_norm_route(1, 32, 12288).kernel == kSplitExperts && add_norm_route(1, 32, 12320).kernel == kStrided);

// Experts are split for up to 64 tokens, or while each tile has an SM: two, with the norm.
static_assert(route(64, 512).kernel == kSplitExperts && route(65, 512).kernel == kStreamingHopper);
static_assert(route(528, 32).kernel == kSplitExperts && route(529, 32).kernel == kStreamingHopper);
static_assert(route(432, 32, 2880, kA100).kernel == kSplitExperts && route(433, 32, 2880, kA100).kernel == kStreaming);
static_assert(add_norm_route(64, 128).kernel == kSplitExperts && add_norm_route(65, 128).kernel == kCluster);
static_assert(add_norm_route(132, 32).kernel == kSplitExperts && add_norm_route(133, 32).kernel == kCluster);

// Tiles shrink to spread over the SMs.
static_assert(route(1, 32) == RouterConfig{kSplitExperts, 1, 4});
static_assert(route(64, 128) == RouterConfig{kSplitExperts, 8, 16});
static_assert(add_norm_route(64, 32) == RouterConfig{kSplitExperts, 2, 16});
static_assert(add_norm_route(64, 128, 12288) == RouterConfig{kSplitExperts, 1, 16});
static_assert(route(256, 128) == RouterConfig{kStreamingHopper, 8, 32});
static_assert(route(4224, 128) == RouterConfig{kStreamingHopper, 64, 64});
static_assert(route(4225, 128) == RouterConfig{kStreamingHopper, 64, 128});
static_assert(route(8192, 6) == RouterConfig{kStreamingHopper, 64, 32});
static_assert(route(8192, 512) == RouterConfig{kStreamingHopper, 64, 128});
static_assert(route(8192, 512, 2880, kA100) == RouterConfig{kStreaming, 64, 256});

// Where no cluster applies, the norm is a launch of its own.
static_assert(add_norm_route(8192, 32, 2880, kA100).kernel == kNormThenRoute);
static_assert(add_norm_route(8192, 128).kernel == kCluster && add_norm_route(8192, 129).kernel == kNormThenRoute);
static_assert(add_norm_route(8192, 32, 768).kernel == kNormThenRoute);
static_assert(add_norm_route(8192, 32, 800).kernel == kCluster);
static_assert(add_norm_route(8192, 32, 6144).kernel == kCluster);
static_assert(add_norm_route(8192, 32, 6176).kernel == kNormThenRoute);

constexpr TopkConfig topk(int tokens, int experts, int top_k = 4, bool renormalize = true, Dtype dtype = Dtype::kBf16) {
  return choose_topk({.num_tokens = tokens, .num_experts = experts, .top_k = top_k, .renormalize = renormalize}, dtype);
}

static_assert(topk(1, 32) == TopkConfig{8, 4} && topk(1, 33) == TopkConfig{16, 8});
static_assert(topk(1, 128) == TopkConfig{16, 8} && topk(1, 129) == TopkConfig{32, 16});
static_assert(topk(32, 128) == TopkConfig{16, 8} && topk(33, 128) == TopkConfig{8, 16});
static_assert(topk(33, 128, 8).lanes == 8 && topk(33, 128, 9).lanes == 16);
static_assert(topk(33, 128, 4, false).lanes == 16 && topk(33, 128, 4, true, Dtype::kFp32).lanes == 16);

constexpr bool plain(int experts, Scoring scoring = {false, nullptr, 1, 1, 1}) {
  return is_plain({.num_experts = experts}, scoring);
}

constexpr float kBias[1] = {};
static_assert(plain(512) && !plain(513) && !plain(1, {true, nullptr, 1, 1, 1}) && !plain(1, {false, kBias, 1, 1, 1}));
static_assert(!plain(1, {false, nullptr, 1, 1, 2}));
static_assert(!plain(32, {false, nullptr, 4, 3, 1}) && plain(32, {false, nullptr, 4, 4, 1}));
static_assert(!plain(32, {false, nullptr, 16, 4, 1}) && plain(32, {false, nullptr, 32, 4, 1}));

constexpr int per_lane(int experts) { return choose_scored_topk(experts).logits_per_lane; }
static_assert(per_lane(1) == 4 && per_lane(128) == 4 && per_lane(129) == 8 && per_lane(256) == 8);
static_assert(per_lane(257) == 12 && per_lane(384) == 12 && per_lane(385) == 16 && per_lane(512) == 16);
static_assert(per_lane(513) == 32 && per_lane(1024) == 32);
