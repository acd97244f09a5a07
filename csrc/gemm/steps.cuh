// How a few rows of 16-bit inputs meet weights that go straight from global memory to the tensor cores.
#pragma once

#include "common/swizzle.cuh"
#include "ptx/sm80.cuh"

namespace pyops {

// A step is 16 bytes from each lane of a quad, in an order that both of mma's operands share.
constexpr int kStepBytes = 64;

// Where a byte of a row lies in shared memory. Rows are a multiple of 128 bytes apart, and the odd ones swap their
// steps in pairs, so that two rows' steps fill the banks.
PYOPS_DEVICE int swizzled(int row, int byte) { return byte ^ swizzle(4 * row, 0); }

constexpr int row_pitch(int64_t columns) { return (2 * static_cast<int>(columns) + 127) & -128; }

// A step's two mma operands, from the weights of rows g and g + 8.
PYOPS_DEVICE void as_operands(uint32_t (&a)[2][4], const uint4& upper, const uint4& lower) {
  a[0][0] = upper.x, a[0][1] = lower.x, a[0][2] = upper.y, a[0][3] = lower.y;
  a[1][0] = upper.z, a[1][1] = lower.z, a[1][2] = upper.w, a[1][3] = lower.w;
}

}  // namespace pyops
