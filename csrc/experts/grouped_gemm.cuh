// How the grouped GEMMs keep their inputs, and what a warp of theirs does with an m16 tile: 16 rows of weights.
//
// Inputs are grouped by expert and contiguous, with no padding between experts. A position is a row of them, a group is
// a tile's run of one expert's positions (groups.cuh), and a place counts from the group's first.
//
// Inputs lie in scratch memory just as the tensor cores want them in shared memory, so that a step's are one contiguous
// copy. A step is a swizzle atom: 64 columns, or two MXFP4 blocks, of every position, in eight 16-byte chunks each.
// - Chunk i of a block holds its columns i, i + 4, ... i + 28, which is the order that decoding gives the weights.
// - Chunks are swizzled by the position's place. A group starts a multiple of 8 into its expert's, so the gather, which
//   knows no groups, counts from there.
#pragma once

#include "common/swizzle.cuh"
#include "experts/expert_kernels.cuh"

namespace pyops {

constexpr int kAtomBlocks = 2;

// The offset of a chunk, counted along the whole row.
PYOPS_DEVICE int64_t chunk_offset(const ExpertsParams& p, int position, int place, int chunk) {
  return (int64_t{chunk >> 3} * p.num_slots + position) * kAtomRowBytes + static_cast<int>(swizzle(place, chunk));
}

PYOPS_DEVICE int64_t column_offset(const ExpertsParams& p, const Group& group, int place, int column) {
  const int chunk = column / kBlockValues * 4 + column % 4;
  return chunk_offset(p, group.first + place, place, chunk) + column % kBlockValues / 4 * 2;
}

// An m16 tile is eight pairs of rows. In the first projection, four tiles interleave their pairs over 64 rows, so that
// each tile's activations make one chunk.
PYOPS_DEVICE int m16_row(const Pass& pass, int m16, int pair) {
  return pass.is_gate_up ? m16 / 4 * 64 + 2 * (4 * pair + m16 % 4) : 16 * m16 + 2 * pair;
}

template <int kN8Tiles>
PYOPS_DEVICE void copy_sums(float (*copy)[4], const float (&sums)[kN8Tiles][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kN8Tiles; ++i) copy[i / 4][i % 4] = sums[i / 4][i % 4];
}

// A warp's m16 tile of weights, and its epilogue.
template <typename T>
class WeightTile {
 public:
  PYOPS_DEVICE WeightTile(const Pass& pass, int expert, int m16)
      : m16_(m16), row_(m16_row(pass, m16, threadIdx.x % 32 / 4)) {
    if (exists(pass)) biases_.load(pass.matrix, int64_t{expert} * pass.matrix.num_rows + row_);
  }

  PYOPS_DEVICE int row() const { return row_; }  // the first of this thread's two
  PYOPS_DEVICE bool exists(const Pass& pass) const { return 16 * m16_ < pass.matrix.num_rows; }

  // Whether all the warp's scales are in range. These are of this thread's two rows, and start on two bytes.
  PYOPS_DEVICE bool scan(const Projection& matrix, int expert, const uint8_t* scales) {
    uint32_t furthest = 0;
#pragma unroll 8
    for (int i = threadIdx.x % 4; i < matrix.num_blocks; i += 4) {
      const uchar2 two = reinterpret_cast<const uchar2*>(scales)[i];
      furthest = max(furthest, max(two.x - Mxfp4<T>::kLeastScale, two.y - Mxfp4<T>::kLeastScale));
    }
    if (__all_sync(kAllLanes, furthest <= Mxfp4<T>::kScaleRange)) return true;
    odd_ = find_odd_blocks<T>(matrix, int64_t{expert} * matrix.num_rows + row_, scales);
    return false;
  }

  PYOPS_DEVICE bool has_odd_blocks() const { return __any_sync(kAllLanes, odd_); }

  // Adds the bias, and then applies SwiGLU, or the routing weights of the group's `targets`.
  template <int kN8Tiles>
  PYOPS_DEVICE void finish(const ExpertsParams& p, const Pass& pass, Group group, const float (&sums)[kN8Tiles][4],
                           const Target* targets) const {
    const int lane = threadIdx.x % 32;
    const float2 bias = biases_.values(pass.matrix);
    const auto first = [&](int n8, int i) { return fmaf(sums[n8][i], Mxfp4<T>::kUnit, bias.x); };
    const auto second = [&](int n8, int i) { return fmaf(sums[n8][i + 2], Mxfp4<T>::kUnit, bias.y); };
    if (pass.is_gate_up) {
      char* chunk = static_cast<char*>(pass.outputs) + chunk_offset(p, group.first + lane / 4, lane / 4, m16_);
#pragma unroll
      for (int n8 = 0; n8 < kN8Tiles; ++n8) {
        const uint32_t pair =
            movmatrix_trans(pack<T>(swiglu(p, first(n8, 0), second(n8, 0)), swiglu(p, first(n8, 1), second(n8, 1))));
        if (8 * n8 + lane / 4 < group.count) st_global(chunk + 8 * n8 * kAtomRowBytes + lane % 4 * 4, pair);
      }
    } else {
#pragma unroll
      for (int n8 = 0; n8 < kN8Tiles; ++n8) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int place = 8 * n8 + lane % 4 * 2 + i;
          const auto [slot, weight] = targets[place];
          if (place < group.count) store_terms(pass, slot, row_, first(n8, i) * weight, second(n8, i) * weight);
        }
      }
    }
  }

  // In place of finish(), for a tile with odd blocks. It takes a copy_sums(), as its loop puts them in local memory.
  PYOPS_DEVICE void finish_odd(const ExpertsParams& p, const Pass& pass, Group group, const float (*sums)[4]) const {
    const float2 bias = biases_.values(pass.matrix);
#pragma unroll 1
    for (int place = threadIdx.x % 4 * 2; place < group.count; place += place % 2 ? 7 : 1) {
      const auto input = [&](int column) {
        return *reinterpret_cast<const T*>(static_cast<const char*>(pass.inputs) +
                                           column_offset(p, group, place, column));
      };
      char* activation = static_cast<char*>(pass.outputs) + column_offset(p, group, place, row_ / 2);
      const float* own = sums[place / 8] + place % 2;
      const float2 rest = {fmaf(own[0], Mxfp4<T>::kUnit, bias.x), fmaf(own[2], Mxfp4<T>::kUnit, bias.y)};
      finish_odd_rows(p, pass, group.expert, row_, group.first + place, rest, odd_, input,
                      reinterpret_cast<T*>(activation));
    }
    __syncwarp();
  }

 private:
  int m16_;
  int row_;
  BiasPair biases_;
  uint32_t odd_ = 0;
};

}  // namespace pyops
