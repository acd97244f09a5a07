// The arithmetic of a streaming softmax with a sink, in base 2.
//
// A row keeps a `row_max`, and sums 2^(score - row_max) and those terms times V. The row_max follows the largest score
// only when that has risen by more than kRescaleThreshold, so after the first keys the sums are almost never rescaled.
#pragma once

#include <cfloat>

#include "common/numeric.cuh"

namespace pyops {

constexpr float kRescaleThreshold = 2;

// The row_max of a row that has seen no key. It is finite, so that a masked score minus it is -inf and not NaN.
constexpr float kInitialMax = -FLT_MAX;

// Moves a row's row_max up to `step_max` if it has to, and returns the factor for the row's sums: exactly 1 if it has
// not.
PYOPS_DEVICE float raise_max(float& row_max, float step_max) {
  const float raised = step_max > row_max + kRescaleThreshold ? step_max : row_max;
  const float factor = ex2_approx(row_max - raised);
  row_max = raised;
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

  PYOPS_DEVICE Normalizer(float row_max, float sum, float sink) {
    const float sink_score = sink * kLog2e;
    const bool sink_leads = sink_score > row_max;
    const float lesser = ex2_approx(-fabsf(sink_score - row_max));
    const float total = sink_leads ? fmaf(sum, lesser, 1.f) : sum + lesser;
    factor = total == 0 ? 0.f : (sink_leads ? lesser : 1.f) * rcp_approx(total);
    lse = fmaf(lg2_approx(total), kLn2, sink_leads ? sink : row_max * kLn2);
  }
};

}  // namespace pyops
