// The arithmetic of a streaming softmax with a sink, in base 2.
//
// A row keeps a `peak`, and sums 2^(score - peak) and those terms times V. The peak follows the largest score only
// when that has risen by more than kPeakSlack, so after the first keys the sums are almost never rescaled.
#pragma once

#include <cfloat>

#include "common/numeric.cuh"

namespace pyops {

constexpr float kPeakSlack = 2;

// The peak of a row that has seen no key. It is finite, so that a masked score minus it is -inf and not NaN.
constexpr float kNoPeak = -FLT_MAX;

// Moves a row's peak up to `top` if it has to, and returns the factor for the row's sums: exactly 1 if it has not.
PYOPS_DEVICE float raise_peak(float& peak, float top) {
  const float raised = top > peak + kPeakSlack ? top : peak;
  const float factor = ex2_approx(peak - raised);
  peak = raised;
  return factor;
}

// Of a step's kGroups groups of 16 keys, visits those that reach below `begin` and those that reach to `end` or past
// it. The keys between, which every row sees, cost no instruction.
template <int kGroups, typename Early, typename Late>
PYOPS_DEVICE void for_masked_groups(int begin, int end, Early early, Late late) {
#pragma unroll
  for (int group = kGroups - 1; group >= 0; --group) {
    if (group * 16 + 16 <= end) break;
    late(group);
  }
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    if (group * 16 >= begin) break;
    early(group);
  }
}

// Ends a row. The sink joins here, once, however the keys were divided.
struct Normalizer {
  float factor;  // for the weighted sum of V
  float lse;

  PYOPS_DEVICE Normalizer(float peak, float sum, float sink) {
    const float sink_score = sink * kLog2e;
    const bool sink_leads = sink_score > peak;
    const float lesser = ex2_approx(-fabsf(sink_score - peak));
    const float total = sink_leads ? fmaf(sum, lesser, 1.f) : sum + lesser;
    factor = total == 0 ? 0.f : (sink_leads ? lesser : 1.f) * rcp_approx(total);
    lse = fmaf(lg2_approx(total), kLn2, sink_leads ? sink : peak * kLn2);
  }
};

}  // namespace pyops
