// An n8 tile: eight rows of a decode tile in one warp's registers.
//
// A decode has about 8 rows, half of an mma's M. So both products are transposed, and rows go on the N axis:
//
//   scores^T [keys, rows] = K Q^T        out^T [head_dim, rows] += V^T p^T
//
// A lane thus holds rows 2 * (lane % 4) and the next, at keys or columns lane / 4 and eight further.
#pragma once

#include "attention/copy.cuh"
#include "attention/softmax.cuh"

namespace pyops {

// Reads 16 keys from a shared tile as left operands, a slice of 16 columns at a time, given their fragment_address().
template <typename T, int kHeadDim, bool kFp8, int kAtomBytes>
struct KvFragments {
  using Value = ValueType<T, kFp8>;
  static constexpr int kSlices = kHeadDim / 16;

  // ldmatrix gives a lane four neighbouring FP8 columns where the mma expects two and two. A dot product does not
  // care, as long as Q's columns are dealt the same way. This is the pair that a lane's half of a slice takes.
  static PYOPS_DEVICE int q_pair(int half) { return kFp8 ? lane_id() % 4 * 2 + half : lane_id() % 4 + half * 4; }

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
  static PYOPS_DEVICE int out_column(int half) { return kFp8 ? lane_id() / 4 * 2 + half : lane_id() / 4 + half * 8; }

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
struct N8Tile : SoftmaxFragment<Fragments::kSlices, true> {
  static constexpr int kSlices = Fragments::kSlices;

  uint32_t q[kSlices][2];
  int last_keys[2];  // less the place of this lane's first key in a group

  PYOPS_DEVICE void load_q(const AttentionParams& p, const Tile& tile, int first_row) {
    const auto* pairs = reinterpret_cast<const uint32_t*>(tile.address(p.q, tile.query(p, first_row + lane_id() / 4)));
#pragma unroll
    for (int i = 0; i < kSlices * 2; ++i) q[i / 2][i % 2] = pairs[i / 2 * 8 + Fragments::q_pair(i % 2)];
  }

  PYOPS_DEVICE void find_last_keys(const AttentionParams& p, const Tile& tile, int first_row) {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd)
      last_keys[odd] = tile.last_key(p, first_row + lane_id() % 4 * 2 + odd) - lane_id() / 4;
  }

  // For Mask::apply().
  template <typename IsHidden>
  PYOPS_DEVICE void hide(float (&scores)[4], int step_key, int group, IsHidden is_hidden) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (is_hidden(group * 16 + i / 2 * 8, last_keys[i % 2] - step_key)) scores[i] = -INFINITY;
    }
  }

  // The same for a tree, given these rows' nodes.
  template <int kCount>
  static PYOPS_DEVICE void hide(float (&scores)[kCount][4], int step_key, const TreeNode* nodes) {
#pragma unroll
    for (int i = 0; i < kCount * 2; ++i) {
      const uint32_t seen = nodes[lane_id() % 4 * 2 + i % 2].seen_from(step_key + i / 2 * 16 + lane_id() / 4);
      if (!(seen & 1)) scores[i / 2][i % 2] = -INFINITY;
      if (!(seen >> 8 & 1)) scores[i / 2][i % 2 + 2] = -INFINITY;
    }
  }

  // Turns one group's scores into p, the right operand of the product with V.
  PYOPS_DEVICE void exponentiate(const float (&scores)[4], uint32_t (&p_frag)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float even = ex2_approx(scores[half * 2] - this->row_max[0]);
      const float odd = ex2_approx(scores[half * 2 + 1] - this->row_max[1]);
      this->row_sum[0] += even, this->row_sum[1] += odd;
      p_frag[half] = movmatrix_trans(pack<typename Fragments::Value>(even, odd));
    }
  }

  PYOPS_DEVICE void store(SoftmaxState<kSlices * 16>* states) const {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      auto& row = states[lane_id() % 4 * 2 + odd];
#pragma unroll
      for (int i = 0; i < kSlices * 2; ++i)
        row.out[i / 2 * 16 + Fragments::out_column(i % 2)] = this->out[i / 2][i % 2 * 2 + odd];
      const float sum = this->whole_sum(odd);
      if (lane_id() < 4) row.row_max = this->row_max[odd], row.row_sum = sum;
    }
  }
};

}  // namespace pyops
