// Eight rows of a decode tile in one warp's registers.
//
// A decode has about 8 rows, half of an mma's M. So both products are transposed, and rows go on the N axis:
//
//   scores^T [keys, rows] = K Q^T        out^T [head_dim, rows] += V^T 2^scores^T
//
// A lane thus holds rows 2 * (lane % 4) and the next, at keys or columns lane / 4 and eight further.
#pragma once

#include "attention/copy.cuh"
#include "attention/softmax.cuh"

namespace pyops {

// A row's softmax over some of its keys. The padding also spreads a warp's stores over all banks.
template <int kHeadDim>
struct alignas(16) SoftmaxState {
  float out[kHeadDim];
  float row_max;
  float sum;
};

// Reads 16 keys from a shared tile as left operands, a slice of 16 columns at a time. `fragment` is this lane's
// ldmatrix address: of key lane % 16, at chunk lane / 16.
template <typename T, int kHeadDim, bool kFp8, int kAtomBytes>
struct KvFragments {
  using ValueType = std::conditional_t<kFp8, __half, T>;  // e4m3 widens to fp16 in one instruction
  static constexpr int kSlices = kHeadDim / 16;

  // ldmatrix gives a lane four neighbouring FP8 columns where the mma expects two and two. A dot product does not
  // care, as long as Q's columns are dealt the same way. This is the pair that a lane's half of a slice takes.
  static PYOPS_DEVICE int q_pair(int lane, int half) { return kFp8 ? lane % 4 * 2 + half : lane % 4 + half * 4; }

  template <typename Use>
  static PYOPS_DEVICE void for_each_k(uint32_t fragment, Use use) {
#pragma unroll
    for (int slice = 0; slice < kSlices; slice += kFp8 ? 2 : 1) {
      uint32_t m[4];
      ldmatrix_x4(m, skip_chunks(fragment, slice % 4 * (kFp8 ? 1 : 2)) + slice / 4 * kAtomBytes);
      if constexpr (kFp8) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint32_t early = m[i * 2], late = m[i * 2 + 1];
          const uint32_t k[4] = {widen_fp8<T>(early), widen_fp8<T>(late), widen_fp8<T>(early >> 16),
                                 widen_fp8<T>(late >> 16)};
          use(slice + i, k);
        }
      } else {
        use(slice, m);
      }
    }
  }

  // Transposed as 16-bit pairs, a register of FP8 holds two columns of two keys. Regrouped by column, the even one
  // serves as the operand's upper half and the odd one as its lower. This is the column that a lane's half yields.
  static PYOPS_DEVICE int out_column(int lane, int half) { return kFp8 ? lane / 4 * 2 + half : lane / 4 + half * 8; }

  template <typename Use>
  static PYOPS_DEVICE void for_each_v(uint32_t fragment, Use use) {
#pragma unroll
    for (int slice = 0; slice < kSlices; slice += kFp8 ? 2 : 1) {
      uint32_t m[4];
      const uint32_t atom = fragment + slice / 4 * kAtomBytes;
      if constexpr (kFp8) {
        ldmatrix_x4_trans(m, skip_chunks(atom, 4 + slice % 4));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint32_t early = __byte_perm(m[i * 2], 0, 0x3120), late = __byte_perm(m[i * 2 + 1], 0, 0x3120);
          const uint32_t v[4] = {widen_fp8<__half>(early), widen_fp8<__half>(early >> 16), widen_fp8<__half>(late),
                                 widen_fp8<__half>(late >> 16)};
          use(slice + i, v);
        }
      } else {
        ldmatrix_x4_trans(m, skip_chunks(atom, slice % 4 * 2) + kHeadDim / 64 * kAtomBytes);
        const uint32_t v[4] = {m[0], m[2], m[1], m[3]};
        use(slice, v);
      }
    }
  }
};

template <typename Fragments>
struct N8Tile {
  static constexpr int kSlices = Fragments::kSlices;

  uint32_t q[kSlices][2];
  int positions[2];  // less the place of this lane's first key in a group
  float out[kSlices][4] = {};
  float row_max[2] = {kInitialMax, kInitialMax};
  float row_sum[2] = {};  // of this lane's keys

  static PYOPS_DEVICE int lane() { return threadIdx.x % 32; }

  PYOPS_DEVICE void load_q(const AttentionParams& p, const Tile& tile, int first_row) {
    const auto* pairs = reinterpret_cast<const uint32_t*>(tile.address(p.q, tile.query(p, first_row + lane() / 4)));
#pragma unroll
    for (int i = 0; i < kSlices * 2; ++i) q[i / 2][i % 2] = pairs[i / 2 * 8 + Fragments::q_pair(lane(), i % 2)];
  }

  PYOPS_DEVICE void find_positions(const AttentionParams& p, const Tile& tile, int first_row) {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) positions[odd] = tile.position(p, first_row + lane() % 4 * 2 + odd) - lane() / 4;
  }

  PYOPS_DEVICE void mask(float (&scores)[4], int first_key, unsigned window) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned distance = positions[i % 2] - (first_key + i / 2 * 8);
      if (distance >= window) scores[i] = -INFINITY;
    }
  }

  template <int kGroups>
  PYOPS_DEVICE void update_row_max(const float (&scores)[kGroups][4]) {
    float step_max[2] = {scores[0][0], scores[0][1]};
#pragma unroll
    for (int i = 2; i < kGroups * 4; ++i) step_max[i % 2] = fmaxf(step_max[i % 2], scores[i / 4][i % 4]);
    if (!__any_sync(kAllLanes,
                    step_max[0] > row_max[0] + kRescaleThreshold || step_max[1] > row_max[1] + kRescaleThreshold))
      return;
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const float factor = raise_max(row_max[odd], warp_reduce_max<8, 4>(step_max[odd]));
      row_sum[odd] *= factor;
#pragma unroll
      for (auto& slice : out) slice[odd] *= factor, slice[odd + 2] *= factor;
    }
  }

  // Turns one group's scores into the right operand of the product with V.
  PYOPS_DEVICE void exponentiate(const float (&scores)[4], uint32_t (&p_frag)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float even = ex2_approx(scores[half * 2] - row_max[0]), odd = ex2_approx(scores[half * 2 + 1] - row_max[1]);
      row_sum[0] += even, row_sum[1] += odd;
      p_frag[half] = movmatrix_trans(pack<typename Fragments::ValueType>(even, odd));
    }
  }

  PYOPS_DEVICE void store(SoftmaxState<kSlices * 16>* partials) const {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      auto& row = partials[lane() % 4 * 2 + odd];
#pragma unroll
      for (int i = 0; i < kSlices * 2; ++i)
        row.out[i / 2 * 16 + Fragments::out_column(lane(), i % 2)] = out[i / 2][i % 2 * 2 + odd];
      const float sum = warp_reduce_sum<8, 4>(row_sum[odd]);
      if (lane() < 4) row.row_max = row_max[odd], row.sum = sum;
    }
  }
};

}  // namespace pyops
