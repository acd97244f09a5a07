// Turns MXFP4 weights, in the checkpoint's own layout, into operands for the tensor cores.
//
// A nibble is a tiny float: a sign, two bits of exponent and one of mantissa, with 0.5 as its subnormal. Moved to the
// sign bit and the foot of a 16-bit float's exponent, it means the same value times a constant power of two. One
// product then applies the block's scale, exactly.
//
// That takes a range of scales. A block with another counts as zeros on the tensor cores, and if it is more than that,
// it is odd: the epilogue adds its products in float64.
#pragma once

#include "common/numeric.cuh"
#include "experts/experts.h"

namespace pyops {

template <typename T>
struct Mxfp4 {
  static constexpr bool kHalf = std::is_same_v<T, __half>;

  // Decoded weights count in this unit, so that the range holds GPT-OSS's scales, 115 to 136.
  static constexpr float kUnit = kHalf ? 1 << 8 : 1 << 15;
  static constexpr uint32_t kLeastScale = kHalf ? 112 : 32;
  static constexpr uint32_t kScaleRange = kHalf ? 24 : 111;

  static PYOPS_DEVICE bool in_range(uint32_t scale) { return scale - kLeastScale <= kScaleRange; }

  // Out of range, the scale whose factor is zero.
  static PYOPS_DEVICE uint32_t kept(uint32_t scale) { return in_range(scale) ? scale : kHalf ? 106 : 145; }

  // A kept() scale as a pair of T, for decode().
  static PYOPS_DEVICE uint32_t factor(uint32_t scale) {
    return kHalf ? (scale - 106) * 0x04000400 : (scale + 111) * 0x00800080;
  }

  // Padding, which is zeros with a scale of 0, is not.
  static PYOPS_DEVICE bool is_odd(uint32_t scale, const uint4& block) {
    return !in_range(scale) && (scale == 255 || (block.x | block.y | block.z | block.w) & 0x77777777);
  }

  // Makes a thread's scales kept() ones, and tells whether a block is odd.
  template <int kSteps>
  static PYOPS_DEVICE bool drop_odd(uint32_t (&scales)[kSteps][2], const uint4 (&blocks)[kSteps][2]) {
    uint32_t furthest = 0;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) furthest = max(furthest, scales[i / 2][i % 2] - kLeastScale);
    if (furthest <= kScaleRange) [[likely]]
      return false;
    bool any = false;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      uint32_t& scale = scales[i / 2][i % 2];
      any |= is_odd(scale, blocks[i / 2][i % 2]), scale = kept(scale);
    }
    return any;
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

// Where `row` and the next have odd blocks: a bit for each index modulo 32, counted along both. `scales` are theirs.
// A whole warp calls this, with a pair of rows for each quad.
template <typename T>
PYOPS_DEVICE uint32_t find_odd_blocks(const Projection& matrix, int64_t row, const uint8_t* scales) {
  const uint4* blocks = reinterpret_cast<const uint4*>(matrix.blocks) + row * matrix.num_blocks;
  uint32_t odd = 0;
#pragma unroll 1
  for (int i = threadIdx.x % 4; i < 2 * matrix.num_blocks; i += 4)
    odd |= Mxfp4<T>::is_odd(scales[i], blocks[i]) << i % 32;
  return warp_reduce_sum<4>(odd);  // No two lanes have the same bit.
}

// What those blocks add to the two rows' products with `input(0)`, `input(1)` and so on.
template <typename T, typename Input>
PYOPS_DEVICE double2 odd_products(const Projection& matrix, int64_t row, uint32_t odd, Input input) {
  double2 sums = {};
  for (; odd != 0; odd &= odd - 1) {
#pragma unroll 1
    for (int index = __ffs(odd) - 1; index < 2 * matrix.num_blocks; index += 32) {
      const int64_t block = row * matrix.num_blocks + index;
      const int scale = matrix.scales[block];
      if (Mxfp4<T>::in_range(scale)) continue;
      const bool is_second = index >= matrix.num_blocks;
      const int first_column = (is_second ? index - matrix.num_blocks : index) * kBlockValues;
      double sum = 0;
#pragma unroll 1
      for (int part = 0; part < 2; ++part) {
        const uint64_t nibbles = reinterpret_cast<const uint64_t*>(matrix.blocks)[2 * block + part];
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const int nibble = nibbles >> 4 * i, halves = 0xc8643210 >> (nibble & 7) * 4 & 15;
          sum += double(nibble & 8 ? -halves : halves) * static_cast<float>(input(first_column + 16 * part + i));
        }
      }
      const double half = __hiloint2double(scale == 255 ? -1 : (scale - 128 + 1023) << 20, 0);
      is_second ? sums.y += half* sum : sums.x += half * sum;
    }
  }
  return sums;
}

}  // namespace pyops
