// What the experts' kernels share. Each is launched once for each projection:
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

// One of the two launches.
struct Pass {
  Projection matrix;
  bool is_gate_up;
  const void* inputs;
  void* outputs;
};

Status launch_slot_gemv_hopper(const ExpertsParams& p, ScratchAllocator& scratch,
                               Stream stream);  // It does the sum too.
Status launch_grouped_gemv(const ExpertsParams& p, const Pass& gate_up, const Pass& down, Stream stream);
Status launch_grouped_gemv_hopper(const ExpertsParams& p, const Pass& gate_up, const Pass& down, Stream stream);

// These two take and leave inputs in swizzle atoms: see grouped_gemm.cuh.
Status launch_grouped_gemm(const ExpertsParams& p, const Pass& pass, Stream stream);
Status launch_grouped_gemm_hopper(const ExpertsParams& p, const Pass& pass, Stream stream);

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

// Does the work of `row` and the next for one position, in float64, where a scale does not fit Mxfp4<T>.
template <typename T, typename Input>
PYOPS_DEVICE void finish_exactly(const ExpertsParams& p, const Pass& pass, int expert, int row, int position,
                                 Input input, T* activation) {
  const int64_t first_row = int64_t{expert} * pass.matrix.num_rows + row;
  BiasPair biases;
  biases.load(pass.matrix, first_row);
  const float2 bias = biases.values(pass.matrix);
  const double first = exact_product(pass.matrix, first_row, input) + bias.x;
  const double second = exact_product(pass.matrix, first_row + 1, input) + bias.y;
  if (pass.is_gate_up) {
    *activation = swiglu(p, first, second);
  } else {
    const int slot = slot_at(p, position);
    store_terms(pass, slot, row, first * p.weights[slot], second * p.weights[slot]);
  }
}

}  // namespace pyops
