// Top-k selection and softmax over a row of router logits.
//
// kLanes neighbouring lanes own a token, and lane l holds the experts l, l + kLanes, and so on. Each logit becomes an
// integer key that sorts as the ranking does, with the expert's id in its low bits. Keys are thus distinct, and the
// next choice is simply the largest key below the last: ties, NaN and duplicates need no cases of their own.
#pragma once

#include "common/numeric.cuh"
#include "routing/routing.h"

namespace pyops {

// A float made from 16 bits has its low 13 clear, which is room for the id.
template <typename T>
struct Ranking {
  using Key = std::conditional_t<sizeof(T) == 2, uint32_t, unsigned long long>;
  static constexpr int kShift = sizeof(T) == 2 ? 0 : 30;
  static constexpr uint32_t kIdMask = 2 * kMaxRoutedExperts - 1;
  static constexpr Key kAboveAll = sizeof(T) == 2 ? 0 : Key(1ull << 62);  // modulo the range
  static constexpr uint32_t kSign = 0x80000000;

  // A logit's level, which is 0 for NaN. -0 and +0 meet at kSign.
  static PYOPS_DEVICE uint32_t ordered(float logit) {
    const uint32_t bits = __float_as_uint(logit);
    return isnan(logit) ? 0 : bits & kSign ? -bits : bits | kSign;
  }

  // Never 0, which is left for places past the last expert.
  static PYOPS_DEVICE Key key(float logit, int id) { return Key{ordered(logit)} << kShift | (kMaxRoutedExperts - id); }

  static PYOPS_DEVICE int id(Key key) { return kMaxRoutedExperts - static_cast<int>(key & kIdMask); }
  static PYOPS_DEVICE uint32_t level(Key key) { return static_cast<uint32_t>((key & ~Key{kIdMask}) >> kShift); }
  static PYOPS_DEVICE float logit(uint32_t level) { return __uint_as_float(level & kSign ? level ^ kSign : -level); }

  // The largest of `keys` below `last`, less `last`. That subtraction wraps the smaller keys above the others, in
  // order.
  template <int kCount>
  static PYOPS_DEVICE Key step_down(const Key (&keys)[kCount], Key last) {
#if __CUDA_ARCH__ == 900
    if constexpr (sizeof(Key) == 8 && kCount > 4) {  // They sort as doubles too, which takes a third of the ALU's time.
      const double bound = __longlong_as_double(last);
      double next[2] = {};
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (const double key = __longlong_as_double(keys[i]); key < bound && key > next[i % 2]) next[i % 2] = key;
      }
      return __double_as_longlong(next[0] > next[1] ? next[0] : next[1]) - last;
    }
#endif
    Key next = 0;
#pragma unroll
    for (const Key key : keys) next = max(next, key - last);
    return next;
  }

  // exp(logit - best), which is 1 for a tie even among infinities or NaNs, and otherwise 0 for NaN.
  static PYOPS_DEVICE float exp_from_max(Key key, Key best) {
    const uint32_t own = level(key), top = level(best);
    const float value = ex2_approx((logit(own) - logit(top)) * kLog2e);
    return key == 0 ? 0.f : own == top ? 1.f : own == 0 ? 0.f : value;
  }
};

// The expert of a lane's logit i. Past the last, it repeats that one.
template <int kLanes>
PYOPS_DEVICE int held_expert(const Routing& r, int i) {
  return min(i * kLanes + static_cast<int>(threadIdx.x % kLanes), r.num_experts - 1);
}

struct NoObserver {
  PYOPS_DEVICE void operator()(int, int, int) const {}
};

// A whole warp calls this. Lanes with no token of their own take part in the shuffles, and store nothing.
// `observe(token, choice, expert)` hears of each id that is stored.
template <int kLanes, bool kUnrolled, typename T, int kPerLane, typename Observer = NoObserver>
PYOPS_DEVICE void select_experts(const Routing& r, const T (&logits)[kPerLane], int64_t token, bool has_token,
                                 Observer observe = {}) {
  using Rank = Ranking<T>;
  using Key = typename Rank::Key;
  constexpr int kChoicesPerLane = ceil_div(kMaxTopK, kLanes);
  const int lane = threadIdx.x % kLanes;

  Key keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int id = i * kLanes + lane;
    const Key key = Rank::key(logits[i], id);
    keys[i] = id < r.num_experts ? key : 0;
  }

  // Lane l keeps choice l.
  Key best = 0, last = Rank::kAboveAll, chosen[kChoicesPerLane] = {};
#pragma unroll(kUnrolled ? kMaxTopK : 1)
  for (int choice = 0; choice < kMaxTopK; ++choice) {
    if (choice == r.top_k) break;
    last += warp_reduce_max<kLanes>(Rank::step_down(keys, last));
    if (choice == 0) best = last;
#pragma unroll
    for (int i = 0; i < kChoicesPerLane; ++i) chosen[i] = choice == i * kLanes + lane ? last : chosen[i];
  }

  float p[kChoicesPerLane] = {}, total = 0;
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    if (i > 0 && i * kLanes >= r.top_k) break;
    total += p[i] = Rank::exp_from_max(chosen[i], best);
  }
  if (!r.renormalize) {
    total = 0;
#pragma unroll
    for (const Key key : keys) total += Rank::exp_from_max(key, best);
  }
  total = warp_reduce_sum<kLanes>(total);

#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    if (const int choice = i * kLanes + lane; choice < r.top_k && has_token) {
      r.weights[token * r.top_k + choice] = p[i] * rcp_approx(total);
      r.ids[token * r.top_k + choice] = Rank::id(chosen[i]);
      observe(token, choice, Rank::id(chosen[i]));
    }
  }
}

// A warp selects for one token.
template <int kPerLane, typename Observer>
PYOPS_DEVICE void select_token(const Routing& r, const float* logits, int64_t token, Observer observer) {
  float held[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) held[i] = logits[held_expert<32>(r, i)];
  select_experts<32, false>(r, held, token, true, observer);
}

}  // namespace pyops
