// What the experts' kernels share. They make two passes:
//
//   activations[position] = swiglu(gate_up[expert] x[token] + bias), rounded to the dtype
//   terms[slot] = (down[expert] activations[position] + bias) * weights[slot], in fp32
//
// Weights lie along M and tokens along N. A thread's two rows of an mma are neighbours in the matrix,
// so that it holds both a gate and its `up`.
#pragma once

#include <cfloat>

#include "common/launch.cuh"
#include "experts/config.h"
#include "experts/groups.cuh"
#include "experts/mxfp4.cuh"

namespace pyops {

struct Pass {
  Projection matrix;
  bool is_gate_up;
  const void* inputs;
  void* outputs;
};

Status launch_slot_gemv_hopper(const ExpertsParams& p, Stream stream);  // It does the sum too.
Status launch_grouped_gemv(const ExpertsParams& p, const Pass& gate_up, const Pass& down, Stream stream);
Status launch_grouped_gemv_hopper(const ExpertsParams& p, const Pass& gate_up, const Pass& down, Stream stream);

// These two take and leave inputs in swizzle atoms: see grouped_gemm.cuh.
Status launch_grouped_gemm(const ExpertsParams& p, const Pass& pass, Stream stream);
// `counters` are num_experts + 1 words, which the kernel before has zeroed before its trigger.
Status launch_grouped_gemm_hopper(const ExpertsParams& p, const Pass& gate_up, const Pass& down, int* counters,
                                  Stream stream);

// Unlike fmin and fmax, this keeps a NaN.
template <typename Real>
PYOPS_DEVICE Real clamp(Real value, Real low, Real high) {
  if constexpr (std::is_same_v<Real, float>) {
    return min_nan(max_nan(value, low), high);
  } else {
    return value < low ? low : value > high ? high : value;
  }
}

template <typename Real>
PYOPS_DEVICE float swiglu(const ExpertsParams& p, Real gate, Real up) {
  gate = clamp<Real>(gate, sizeof(Real) == 4 ? -FLT_MAX : -DBL_MAX, p.limit);  // -inf would give -inf * 0
  const float sigmoid = rcp_approx(1 + ex2_approx(static_cast<float>(gate * (-kLog2e * p.alpha))));
  return static_cast<float>(gate * sigmoid * (clamp<Real>(up, -p.limit, p.limit) + 1));
}

// The biases of two neighbouring rows. Loading does not wait for them.
struct BiasPair {
  uint32_t bits[2];

  PYOPS_DEVICE void load(const Projection& matrix, int64_t row) {
    for (int i = 0; i < 2; ++i) bits[i] = load_bits(matrix.bias, matrix.bias_dtype, row + i);
  }
  PYOPS_DEVICE float2 values(const Projection& matrix) const {
    return {bits_to_float(bits[0], matrix.bias_dtype), bits_to_float(bits[1], matrix.bias_dtype)};
  }
};

// Where a column of the second projection goes.
struct Target {
  int slot;
  float weight;

  static PYOPS_DEVICE Target of(const ExpertsParams& p, int position) {
    const int slot = slot_at(p, position);
    return {slot, p.weights[slot]};
  }
};

PYOPS_DEVICE void store_terms(const Pass& pass, int slot, int row, float first, float second) {
  float* terms = static_cast<float*>(pass.outputs) + int64_t{slot} * pass.matrix.num_rows;
  *reinterpret_cast<float2*>(terms + row) = {first, second};
}

// Finishes `row` and the next for one position, where they have odd blocks. `sums` has the rest, and the bias.
template <typename T, typename Input>
PYOPS_DEVICE void finish_odd_rows(const ExpertsParams& p, const Pass& pass, int expert, int row, int position,
                                  float2 sums, uint32_t odd, Input input, T* activation) {
  const double2 rest = odd_products<T>(pass.matrix, int64_t{expert} * pass.matrix.num_rows + row, odd, input);
  if (pass.is_gate_up) {
    *activation = swiglu(p, sums.x + rest.x, sums.y + rest.y);
  } else {
    const auto [slot, weight] = Target::of(p, position);
    store_terms(pass, slot, row, (sums.x + rest.x) * weight, (sums.y + rest.y) * weight);
  }
}

}  // namespace pyops
