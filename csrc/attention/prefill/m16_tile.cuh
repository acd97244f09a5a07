// Sixteen rows of a prefill tile in one warp's registers. mma and wgmma lay out their accumulators alike, so both
// prefill kernels share everything but the two products.
//
// An accumulator is float[columns / 8][4]. A lane holds two rows, lane / 4 in [..][0..1] and eight below in [..][2..3],
// at columns 2 * (lane % 4) and the next of each eight.
#pragma once

#include "attention/copy.cuh"
#include "attention/softmax.cuh"

namespace pyops {

// What the warps that compute need to know of a tile.
struct alignas(16) TilePlan {
  int key_begin;
  int key_end;
  int unmasked_begin;
  int unmasked_end;
  // The softmax finds the largest score before it scales, and scales masked scores of -inf. So the factor must be
  // positive, and its sign moves into Q.
  float scale;
  float v_scale;
  bool negate_q;
  bool exists;

  TilePlan() = default;
  PYOPS_DEVICE TilePlan(const AttentionParams& p, const Tile& tile)
      : key_begin(tile.key_begin),
        key_end(tile.key_end),
        unmasked_begin(tile.unmasked_begin(p)),
        unmasked_end(tile.unmasked_end(p)),
        v_scale(p.cache.v_scale[tile.kv_head]),
        exists(true) {
    const float signed_scale = p.scale * kLog2e * p.cache.k_scale[tile.kv_head];
    scale = signed_scale == 0 ? FLT_MIN : fabsf(signed_scale);
    negate_q = signed_scale < 0;
  }

  PYOPS_DEVICE bool needs_mask(int first_key, int count) const {
    return first_key < unmasked_begin || first_key + count > unmasked_end;
  }
};

// And of each of its rows, in shared memory: one thread works out what several then read.
template <int kRows>
struct RowTable {
  RowTarget targets[kRows];
  int positions[kRows];

  PYOPS_DEVICE void describe(const AttentionParams& p, const Tile& tile, int row) {
    targets[row] = RowTarget(p, tile, row, load_sink_bits(p, tile, row));
    positions[row] = tile.position(p, row);
  }
};

// `staging` is the address of the rows in a shared tile whose atoms lie kAtomBytes apart: Q on the way in, and the
// result on the way out.
template <typename T, int kHeadDim, int kAtomBytes>
struct M16Tile {
  uint32_t q[kHeadDim / 16][4];
  float out[kHeadDim / 8][4] = {};
  float row_max[2] = {kInitialMax, kInitialMax};
  float row_sum[2] = {};  // of this lane's columns

  static PYOPS_DEVICE int lane() { return threadIdx.x % 32; }

  // For ldmatrix and stmatrix, of the 16 columns from 16 * slice.
  static PYOPS_DEVICE uint32_t slice_address(uint32_t staging, int slice) {
    return skip_chunks(chunk_address(staging, lane() % 16, lane() / 16), slice % 4 * 2) + slice / 4 * kAtomBytes;
  }

  PYOPS_DEVICE void load_q(uint32_t staging, bool negate) {
#pragma unroll
    for (int slice = 0; slice < kHeadDim / 16; ++slice) ldmatrix_x4(q[slice], slice_address(staging, slice));
    if (!negate) return;
#pragma unroll
    for (int i = 0; i < kHeadDim / 4; ++i) q[i / 4][i % 4] ^= 0x80008000;
  }

  template <int kN8Tiles>
  static PYOPS_DEVICE void mask(float (&scores)[kN8Tiles][4], const int* positions, int first_key, int window) {
    const int all_see_up_to = positions[0] - first_key, all_see_from = positions[15] - first_key - window + 1;
    const int lane_key = first_key + lane() % 4 * 2;
    const int last_seen[2] = {positions[lane() / 4] - lane_key, positions[lane() / 4 + 8] - lane_key};
    const auto hide = [&](int group, auto is_hidden) {
#pragma unroll
      for (int i = group * 8; i < group * 8 + 8; ++i) {
        if (is_hidden(i / 4 * 8 + i % 2, last_seen[i / 2 % 2])) scores[i / 4][i % 4] = -INFINITY;
      }
    };
    for_masked_groups<kN8Tiles / 2>(
        all_see_from, all_see_up_to + 1,
        [&](int group) { hide(group, [&](int key, int last) { return key <= max(last, -1) - window; }); },
        [&](int group) { hide(group, [&](int key, int last) { return key > last; }); });
  }

  // Looks at the scores from n8 tile `from` on. Before the first keys there are no sums to rescale.
  template <int kN8Tiles>
  PYOPS_DEVICE void update_row_max(const float (&scores)[kN8Tiles][4], float scale, bool is_first, int from = 0) {
    float step_max[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float even = scores[from][row * 2], odd = scores[from][row * 2 + 1];
#pragma unroll
      for (int i = from + 1; i < kN8Tiles; ++i)
        even = fmaxf(even, scores[i][row * 2]), odd = fmaxf(odd, scores[i][row * 2 + 1]);
      step_max[row] = fmaxf(even, odd) * scale;
    }
    if (is_first) {
      row_max[0] = fmaxf(warp_reduce_max<4>(step_max[0]), kInitialMax),
      row_max[1] = fmaxf(warp_reduce_max<4>(step_max[1]), kInitialMax);
    } else if (__any_sync(kAllLanes, step_max[0] > row_max[0] + kRescaleThreshold ||
                                         step_max[1] > row_max[1] + kRescaleThreshold)) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float factor = raise_max(row_max[row], warp_reduce_max<4>(step_max[row]));
        row_sum[row] *= factor;
#pragma unroll
        for (auto& n8_tile : out) n8_tile[row * 2] *= factor, n8_tile[row * 2 + 1] *= factor;
      }
    }
  }

  // Turns one group of 16 scores into the left operand of the product with V, and adds them to `step_sum`.
  template <int kN8Tiles>
  PYOPS_DEVICE void exponentiate(const float (&scores)[kN8Tiles][4], int group, float scale, uint32_t (&p_frag)[4],
                                 float (&step_sum)[2]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = &scores[group * 2 + i / 2][i % 2 * 2];
      const float first = ex2_approx(fmaf(pair[0], scale, -row_max[i % 2]));
      const float second = ex2_approx(fmaf(pair[1], scale, -row_max[i % 2]));
      step_sum[i % 2] += first + second;
      p_frag[i] = pack<T>(first, second);
    }
  }

  // What stmatrix does for a slice, on GPUs that lack it.
  static PYOPS_DEVICE void stage_by_words(uint32_t staging, int slice, const uint32_t (&quarters)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t chunk = chunk_address(staging, lane() / 4 + i % 2 * 8, slice % 4 * 2 + i / 2);
      st_shared(chunk + slice / 4 * kAtomBytes + lane() % 4 * 4, quarters[i]);
    }
  }

  // Goes through shared memory, by way of `stage(slice, quarters)`, so that each store is a whole row.
  template <typename Stage>
  PYOPS_DEVICE void store(const RowTarget* targets, float v_scale, float* lse, uint32_t staging, Stage stage) const {
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowTarget& target = targets[lane() / 4 + half * 8];
      const Normalizer normalizer(row_max[half], warp_reduce_sum<4>(row_sum[half]), target.sink);
      factors[half] = normalizer.factor * v_scale;
      if (lse && lane() % 4 == 0 && target.out) lse[target.lse_index] = normalizer.lse;
    }
#pragma unroll
    for (int slice = 0; slice < kHeadDim / 16; ++slice) {
      uint32_t quarters[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = &out[slice * 2 + i / 2][i % 2 * 2];
        quarters[i] = pack<T>(pair[0] * factors[i % 2], pair[1] * factors[i % 2]);
      }
      stage(slice, quarters);
    }
    __syncwarp();

    using Copy = RowCopy<16, 32>;
#pragma unroll
    for (int atom = 0; atom < kHeadDim / 64; ++atom) {
      uint4 chunks[Copy::kRounds];
      char* rows[Copy::kRounds];
#pragma unroll
      for (int round = 0; round < Copy::kRounds; ++round) {
        rows[round] = targets[Copy::row(round)].out;
        chunks[round] = ld_shared_v4(Copy::address(staging, round, Copy::chunk()) + atom * kAtomBytes);
      }
#pragma unroll
      for (int round = 0; round < Copy::kRounds; ++round) {
        if (rows[round]) st_global(rows[round] + atom * kAtomRowBytes + Copy::chunk() * 16, chunks[round]);
      }
    }
  }
};

}  // namespace pyops
