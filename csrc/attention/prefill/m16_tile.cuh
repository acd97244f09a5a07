// An m16 tile: 16 rows of a prefill tile in one warp's registers. mma and wgmma lay out their accumulators alike, so
// both prefill kernels share everything but the two products.
//
// An accumulator is float[columns / 8][4]. A lane holds two rows, lane / 4 in [..][0..1] and eight below in [..][2..3],
// at columns 2 * (lane % 4) and the next of each eight.
#pragma once

#include "attention/copy.cuh"
#include "attention/prefill/tile_plan.cuh"
#include "attention/softmax.cuh"
#include "ptx/sm90.cuh"

namespace pyops {

// `staging` is the address of the rows in a shared tile whose atoms lie kAtomBytes apart: Q on the way in, and the
// result on the way out.
template <typename T, bool kFp8, int kHeadDim, int kAtomBytes, int kQSlices = kHeadDim / 16>
struct M16Tile : SoftmaxFragment<kHeadDim / 8, false> {
  uint32_t q[kQSlices][4];  // its first slices of 16 columns

  PYOPS_DEVICE void load_q(uint32_t staging) {
#pragma unroll
    for (int slice = 0; slice < kQSlices; ++slice)
      ldmatrix_x4(q[slice], slice_address(fragment_address(staging), slice, kAtomBytes));
  }

  template <int kN8Tiles, int kRows>
  static PYOPS_DEVICE void apply_mask(float (&scores)[kN8Tiles][4], const AttentionParams& p, const TilePlan& plan,
                                      const RowTable<kRows>& table, int first_row, int step_key) {
    if (plan.unmasked.holds(step_key, kN8Tiles * 8)) return;
    if (plan.negates) {
#pragma unroll
      for (int i = 0; i < kN8Tiles * 4; ++i) scores[i / 4][i % 4] = -scores[i / 4][i % 4];
    }

    const int lane_key = step_key + lane_id() % 4 * 2;
    if (p.tree) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const TreeNode node = table.nodes[first_row + lane_id() / 4 + half * 8];
#pragma unroll
        for (int group = 0; group < kN8Tiles / 2; ++group) {
          const uint32_t seen = node.seen_from(lane_key + group * 16);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            if (!(seen >> (i / 2 * 8 + i % 2) & 1)) scores[group * 2 + i / 2][half * 2 + i % 2] = -INFINITY;
          }
        }
      }
      return;
    }

    const Mask mask{p.window};
    const int* last_keys = table.last_keys + first_row;
    const KeyRange unmasked = mask.seen_by_all(last_keys[0] - step_key, last_keys[15] - step_key);
    const int last[2] = {last_keys[lane_id() / 4] - lane_key, last_keys[lane_id() / 4 + 8] - lane_key};
    mask.apply<kN8Tiles / 2>(unmasked, [&](int group, auto is_hidden) {
#pragma unroll
      for (int i = group * 8; i < group * 8 + 8; ++i) {
        if (is_hidden(i / 4 * 8 + i % 2, last[i / 2 % 2])) scores[i / 4][i % 4] = -INFINITY;
      }
    });
  }

  // Turns one group of 16 scores into p, the left operand of the product with V, and adds that to `step_sum`.
  template <int kN8Tiles>
  PYOPS_DEVICE void exponentiate(const float (&scores)[kN8Tiles][4], int group, float scale, uint32_t (&p_frag)[4],
                                 float (&step_sum)[2]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = &scores[group * 2 + i / 2][i % 2 * 2];
      const float first = ex2_approx(fmaf(pair[0], scale, -this->row_max[i % 2]));
      const float second = ex2_approx(fmaf(pair[1], scale, -this->row_max[i % 2]));
      step_sum[i % 2] += first + second;
      p_frag[i] = pack<ValueType<T, kFp8>>(first, second);
    }
  }

  // Ends one of a tile's several runs of keys. Returns true if the state is now that of them all, or else saves it.
  template <int kRows>
  PYOPS_DEVICE bool join_run(const SplitMemory& memory, const Work& work, int first_row) {
    using Saved = SavedRows<kHeadDim>;
    using State = Saved::State;
    const Split& split = work.split;
    Saved* saved = static_cast<Saved*>(memory.own_states) + blockIdx.x * (kRows / 8);
    if (split.num_splits > 1)
      saved = static_cast<Saved*>(memory.states) + split.first_saved + split.index * ceil_div(work.tile.num_rows, 8);
    saved += first_row / 8;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (first_row + half * 8 >= work.tile.num_rows) break;
      State state{.row_max = this->row_max[half], .row_sum = this->row_sum[half]};
#pragma unroll
      for (int i = 0; i < kHeadDim / 4; ++i) state.out[i] = this->out[i / 2][half * 2 + i % 2];
      if (split.resumes()) state = State::merge({saved[half].load(), state});
      if (split.saves()) saved[half].store(state);
#pragma unroll
      for (int i = 0; i < kHeadDim / 4; ++i) this->out[i / 2][half * 2 + i % 2] = state.out[i];
      this->row_max[half] = state.row_max, this->row_sum[half] = state.row_sum;
    }
    return !split.saves();
  }

  // Goes through shared memory, so that each store is a whole row. GPUs without stmatrix get there word by word.
  template <bool kHasStmatrix>
  PYOPS_DEVICE void store(const RowTarget* targets, float v_scale, float* lse, uint32_t staging) const {
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowTarget& target = targets[lane_id() / 4 + half * 8];
      factors[half] = target.finish(this->row_max[half], this->whole_sum(half), lane_id() % 4 == 0, lse) * v_scale;
    }
#pragma unroll
    for (int slice = 0; slice < kHeadDim / 16; ++slice) {
      uint32_t quarters[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = &this->out[slice * 2 + i / 2][i % 2 * 2];
        quarters[i] = pack<T>(pair[0] * factors[i % 2], pair[1] * factors[i % 2]);
        const uint32_t chunk = chunk_address(staging, lane_id() / 4 + i % 2 * 8, slice % 4 * 2 + i / 2);
        if constexpr (!kHasStmatrix) st_shared(chunk + slice / 4 * kAtomBytes + lane_id() % 4 * 4, quarters[i]);
      }
      if constexpr (kHasStmatrix) stmatrix_x4(slice_address(fragment_address(staging), slice, kAtomBytes), quarters);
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
