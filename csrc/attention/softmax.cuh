// The online softmax with a sink, in base 2:
//
//   p = 2^(score - row_max)        row_sum += p        out += p V
//
// row_max follows the largest score only when that has risen by more than kRescaleThreshold, so after the first keys
// the sums are almost never rescaled.
#pragma once

#include <cfloat>

#include "common/numeric.cuh"

namespace pyops {

constexpr float kRescaleThreshold = 2;
constexpr float kInitialMax = -FLT_MAX;  // finite, so that a masked score minus it is -inf and not NaN

// kColumns of a row's softmax over some of its keys. The padding also spreads a warp's stores over all banks.
template <int kColumns>
struct alignas(16) SoftmaxState {
  float out[kColumns] = {};
  float row_max = kInitialMax;
  float row_sum = 0;

  // The four columns from 4 * index.
  PYOPS_DEVICE SoftmaxState<4> slice(int index) const {
    const float4 columns = reinterpret_cast<const float4*>(out)[index];
    return {{columns.x, columns.y, columns.z, columns.w}, row_max, row_sum};
  }

  // The state over all the keys of `parts`, which have none in common.
  template <int kCount>
  static PYOPS_DEVICE SoftmaxState merge(const SoftmaxState (&parts)[kCount]) {
    SoftmaxState total;
#pragma unroll
    for (const SoftmaxState& part : parts) total.row_max = fmaxf(total.row_max, part.row_max);
#pragma unroll
    for (const SoftmaxState& part : parts) {
      const float factor = ex2_approx(part.row_max - total.row_max);
#pragma unroll
      for (int i = 0; i < kColumns; ++i) total.out[i] = fmaf(part.out[i], factor, total.out[i]);
      total.row_sum = fmaf(part.row_sum, factor, total.row_sum);
    }
    return total;
  }
};

// A lane's part of two rows' states, while they are mma accumulators. Of each accumulator's four values, a row has
// 0 and 1 or 2 and 3, and shares its keys with three other lanes; transposed, 0 and 2 or 1 and 3, and with seven.
template <int kTiles, bool kTransposed>
struct SoftmaxFragment {
  static constexpr int kLanes = kTransposed ? 8 : 4, kSpacing = kTransposed ? 4 : 1;

  float out[kTiles][4] = {};
  float row_max[2] = {kInitialMax, kInitialMax};
  float row_sum[2] = {};  // over this lane's keys

  static PYOPS_DEVICE int element(int row, int i) { return kTransposed ? i * 2 + row : row * 2 + i; }
  PYOPS_DEVICE float whole_sum(int row) const { return warp_reduce_sum<kLanes, kSpacing>(row_sum[row]); }

  // Looks at the scores from accumulator `from` on. Before the first keys there are no sums to rescale.
  // `rows` has a bit for each row that may change.
  template <int kCount>
  PYOPS_DEVICE void update_row_max(const float (&scores)[kCount][4], float scale = 1, bool is_first = false,
                                   int from = 0, int rows = 0b11) {
    float step_max[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float even = scores[from][element(row, 0)], odd = scores[from][element(row, 1)];
#pragma unroll
      for (int i = from + 1; i < kCount; ++i)
        even = fmaxf(even, scores[i][element(row, 0)]), odd = fmaxf(odd, scores[i][element(row, 1)]);
      step_max[row] = rows >> row & 1 ? fmaxf(even, odd) * scale : -INFINITY;
    }
    const auto whole_max = [&](int row) { return warp_reduce_max<kLanes, kSpacing>(step_max[row]); };
    const auto has_risen = [&](int row, float score) { return score > row_max[row] + kRescaleThreshold; };
    if (is_first) {
      row_max[0] = fmaxf(whole_max(0), kInitialMax), row_max[1] = fmaxf(whole_max(1), kInitialMax);
    } else if (__any_sync(kAllLanes, has_risen(0, step_max[0]) || has_risen(1, step_max[1]))) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float largest = whole_max(row), raised = has_risen(row, largest) ? largest : row_max[row];
        const float factor = ex2_approx(row_max[row] - raised);  // exactly 1 for a row that has not risen
        row_max[row] = raised, row_sum[row] *= factor;
#pragma unroll
        for (auto& tile : out) tile[element(row, 0)] *= factor, tile[element(row, 1)] *= factor;
      }
    }
  }
};

// Ends a row. The sink joins here, once, however the keys were divided.
struct Normalizer {
  float factor;  // for `out`
  float lse;

  PYOPS_DEVICE Normalizer(float row_max, float row_sum, float sink) {
    const float sink_score = __fmul_rn(sink, kLog2e);  // never fused, so that every caller gets the same bits
    const bool sink_leads = sink_score > row_max;
    const float lesser = ex2_approx(-fabsf(sink_score - row_max));
    const float total = sink_leads ? fmaf(row_sum, lesser, 1.f) : row_sum + lesser;
    factor = total == 0 ? 0.f : (sink_leads ? lesser : 1.f) * rcp_approx(total);
    lse = fmaf(lg2_approx(total), kLn2, sink_leads ? sink : row_max * kLn2);
  }
};

}  // namespace pyops
