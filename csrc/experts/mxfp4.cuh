// Turns MXFP4 weights, in the checkpoint's own layout, into operands for the tensor cores.
//
// A nibble is a tiny float: a sign, two bits of exponent and one of mantissa, with 0.5 as its subnormal. Moved to the
// sign bit and the foot of a 16-bit float's exponent, it means the same value times a constant power of two. One
// product then applies the block's scale, exactly.
#pragma once

#include "common/numeric.cuh"
#include "experts/experts.h"

namespace pyops {

template <typename T>
struct Mxfp4 {
  static constexpr bool kHalf = std::is_same_v<T, __half>;

  // Decoded weights count in this unit, so that the scales that fit lie around 2^-6, as suits weights below 1.
  static constexpr float kUnit = kHalf ? 1 << 5 : 1 << 15;
  static constexpr uint32_t kLeastScale = kHalf ? 109 : 32;
  static constexpr uint32_t kMostScale = kHalf ? 133 : 143;

  // Whether decode() is right for a block. Padding, which is zeros with a scale of 0, is.
  static PYOPS_DEVICE bool fits(uint32_t scale, const uint4& block) {
    if (scale >= kLeastScale) return scale <= kMostScale;
    return ((block.x | block.y | block.z | block.w) & 0x77777777) == 0;
  }

  // The same for a thread's blocks, and quick where every scale is in range.
  template <int kSteps>
  static PYOPS_DEVICE bool fit(const uint32_t (&scales)[kSteps][2], const uint4 (&blocks)[kSteps][2]) {
    uint32_t furthest = 0;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) furthest = max(furthest, scales[i / 2][i % 2] - kLeastScale);
    if (furthest <= kMostScale - kLeastScale) [[likely]]
      return true;
    bool all = true;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) all &= fits(scales[i / 2][i % 2], blocks[i / 2][i % 2]);
    return all;
  }

  // A scale as a pair of T, for decode().
  static PYOPS_DEVICE uint32_t factor(uint32_t scale) {
    return kHalf ? (max(scale, kLeastScale) - 103) * 0x04000400 : (scale + 111) * 0x00800080;
  }

  // pairs[i] is the word's values i and i + 4. A sum of products does not mind that order, if the inputs share it.
  static PYOPS_DEVICE void decode(uint32_t (&pairs)[4], uint32_t word, uint32_t factor) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t bits;
      if constexpr (kHalf) {
        const uint32_t source = i < 2 ? word : word >> 8;
        bits = (source << (9 - i % 2 * 4) & 0x0e000e00) | (source << (12 - i % 2 * 4) & 0x80008000);
      } else {  // One selection parts the signs from the magnitudes of both nibbles of a byte.
        const uint32_t spread =
            i < 2 ? select_bits(0x88008800, word << 8, word << 2) : select_bits(0x88008800, word, word >> 6);
        bits = (i % 2 ? spread : spread << 4) & 0x81c081c0;
      }
      pairs[i] = multiply_pairs<T>(bits, factor);
    }
  }

  // Two mma operands from a word of each of two rows: `upper` for the operands' first eight rows, `lower` for the rest.
  static PYOPS_DEVICE void decode(uint32_t (&a)[2][4], uint32_t upper, uint32_t lower, uint32_t upper_factor,
                                  uint32_t lower_factor) {
    uint32_t pairs[2][4];
    decode(pairs[0], upper, upper_factor);
    decode(pairs[1], lower, lower_factor);
#pragma unroll
    for (int i = 0; i < 8; ++i) a[i / 4][i % 4] = pairs[i % 2][i / 2];
  }
};

// Pair i of eight 16-bit inputs, in the order of decode().
PYOPS_DEVICE uint32_t input_pair(const uint4& inputs, int i) {
  return __byte_perm(i < 2 ? inputs.x : inputs.y, i < 2 ? inputs.z : inputs.w, i % 2 ? 0x7632 : 0x5410);
}

// A row's product with `input(0)`, `input(1)` and so on, for any scales. Slow. One lane does it, or a whole warp.
template <int kLanes = 1, typename Input>
PYOPS_DEVICE double exact_product(const Projection& matrix, int64_t row, Input input) {
  double sum = 0;
#pragma unroll 1
  for (int column = threadIdx.x % kLanes; column < matrix.num_blocks * kBlockValues; column += kLanes) {
    const int64_t block = row * matrix.num_blocks + column / kBlockValues;
    const int scale = matrix.scales[block];
    const int nibble = matrix.blocks[block * kBlockBytes + column % kBlockValues / 2] >> column % 2 * 4 & 15;
    const int halves = 0xc8643210 >> nibble % 8 * 4 & 15;
    const double half = __hiloint2double(scale == 255 ? -1 : (scale - 128 + 1023) << 20, 0);
    sum = fma(half * (nibble & 8 ? -halves : halves), static_cast<float>(input(column)), sum);
  }
  return warp_reduce_sum<kLanes>(sum);
}

}  // namespace pyops
