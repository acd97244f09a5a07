// Top-k selection and softmax over a row of router logits.
//
// kLanes neighbouring lanes own a token, and lane l holds the experts l, l + kLanes, and so on. Each logit becomes an
// integer key that sorts as the ranking does, with the expert's id in its low bits. Keys are thus distinct, and the
// next choice is simply the largest key below the last: ties, NaN and duplicates need no cases of their own.

#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "moe/topk_route.h"

namespace pyops {
namespace {

constexpr int kThreads = 128;

// A float made from 16 bits has its low 13 clear, which is room for the id.
template <typename T>
struct Ranking {
  using Key = std::conditional_t<sizeof(T) == 2, uint32_t, unsigned long long>;
  static constexpr int kShift = sizeof(T) == 2 ? 0 : 32;
  static constexpr uint32_t kIdMask = 2 * kMaxExperts - 1;
  static constexpr uint32_t kSign = 0x80000000;

  // Never 0, which is left for slots past the last expert.
  static PYOPS_DEVICE Key key(float logit, int id) {
    const uint32_t bits = __float_as_uint(logit);
    const uint32_t ordered = isnan(logit) ? 0 : bits & kSign ? -bits : bits | kSign;  // -0 and +0 meet at kSign
    return Key{ordered} << kShift | (kMaxExperts - id);
  }

  static PYOPS_DEVICE int id(Key key) { return kMaxExperts - static_cast<int>(key & kIdMask); }
  static PYOPS_DEVICE uint32_t level(Key key) { return static_cast<uint32_t>((key & ~Key{kIdMask}) >> kShift); }
  static PYOPS_DEVICE float logit(uint32_t level) { return __uint_as_float(level & kSign ? level ^ kSign : -level); }

  // exp(logit - best), which is 1 for a tie even among infinities or NaNs, and otherwise 0 for NaN.
  static PYOPS_DEVICE float term(Key key, Key best) {
    const uint32_t own = level(key), top = level(best);
    const float value = fast_exp2((logit(own) - logit(top)) * kLog2e);
    return key == 0 ? 0.f : own == top ? 1.f : own == 0 ? 0.f : value;
  }
};

template <typename T, int kLanes, int kPerLane>
__global__ void __launch_bounds__(kThreads) topk_route_kernel(const __grid_constant__ TopkParams p) {
  using Rank = Ranking<T>;
  using Key = typename Rank::Key;
  constexpr int kChoicesPerLane = ceil_div(kMaxTopK, kLanes);
  const int lane = threadIdx.x % kLanes;
  const int64_t token = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / kLanes;
  // Lanes past the last token repeat it, to take part in the shuffles.
  const T* logits = static_cast<const T*>(p.logits) + min(token, p.num_tokens - 1) * p.token_stride;
  const T* sources[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) sources[i] = logits + min(i * kLanes + lane, p.num_experts - 1) * p.expert_stride;
  prefetch_l2(logits + min(lane * kPerLane, p.num_experts - 1) * p.expert_stride);
  wait_for_earlier_kernels();

  Key keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int id = i * kLanes + lane;
    const Key key = Rank::key(*sources[i], id);
    keys[i] = id < p.num_experts ? key : 0;
  }

  // Subtracting the last choice wraps every smaller key above all the others, in order. Lane l keeps choice l.
  Key best = 0, last = 0, chosen[kChoicesPerLane] = {};
#pragma unroll
  for (int choice = 0; choice < kMaxTopK; ++choice) {
    if (choice == p.top_k) break;
    Key next = 0;
#pragma unroll
    for (const Key key : keys) next = max(next, key - last);
    last += lanes_max<kLanes>(next);
    if (choice == 0) best = last;
    if (choice % kLanes == lane) chosen[choice / kLanes] = last;
  }

  float terms[kChoicesPerLane], total = 0;
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) total += terms[i] = Rank::term(chosen[i], best);
  if (!p.renormalize) {
    total = 0;
#pragma unroll
    for (const Key key : keys) total += Rank::term(key, best);
  }
  total = lanes_sum<kLanes>(total);

#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    if (const int choice = i * kLanes + lane; choice < p.top_k && token < p.num_tokens) {
      p.weights[token * p.top_k + choice] = terms[i] * fast_reciprocal(total);
      p.ids[token * p.top_k + choice] = Rank::id(chosen[i]);
    }
  }
}

template <typename T, int kLanes, int kPerLane>
Status launch(const TopkParams& p, Queue queue) {
  const auto blocks = static_cast<unsigned>(ceil_div<int64_t>(p.num_tokens, kThreads / kLanes));
  return launch_kernel<topk_route_kernel<T, kLanes, kPerLane>>({blocks, kThreads}, queue, p);
}

}  // namespace

Status launch_topk_route(const TopkParams& params, Queue queue) {
  if (params.num_tokens == 0) return cudaSuccess;
  return visit_type(params.dtype, [&]<typename T>(T) {
    static_assert(kMaxExperts == 32 * 16);
    if (params.num_experts <= 32) return launch<T, 8, 4>(params, queue);
    if (params.num_experts <= 128) return launch<T, 16, 8>(params, queue);
    return launch<T, 32, 16>(params, queue);
  });
}

}  // namespace pyops
