// One warp's share of a decode tile: eight rows, over steps of keys that arrive through a ring in shared memory.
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
struct alignas(16) PartialRow {
  float out[kHeadDim];
  float peak;
  float sum;
};

// How a decode block is built. One of 8 rows gives each warp a ring of its own, and has no barrier in its loop.
// One of 32 rows has a single ring.
template <int kHeadDim_, bool kFp8_, int kRows_, bool kLong_, int kWarps_, int kStepKeys_, int kStages_>
struct DecodeShape {
  static constexpr int kHeadDim = kHeadDim_, kRows = kRows_, kWarps = kWarps_, kStepKeys = kStepKeys_,
                       kStages = kStages_;
  static constexpr bool kFp8 = kFp8_;
  static constexpr bool kLong = kLong_;  // a sequence may be shared among blocks
  static constexpr int kThreads = kWarps * 32;
  static constexpr int kRings = kRows == 8 ? kWarps : 1;
  static constexpr int kRingThreads = kThreads / kRings;
  static constexpr int kStepBytes = kStepKeys * kHeadDim * (kFp8 ? 2 : 4);
  static_assert(kRows == 8 || kRows == 8 * kWarps);
};

template <typename T, typename Shape>
class DecodeWarp {
  static constexpr int kHeadDim = Shape::kHeadDim, kStages = Shape::kStages;
  static constexpr bool kFp8 = Shape::kFp8;
  using Loader = KeyLoader<kHeadDim, Shape::kStepKeys, Shape::kRingThreads>;
  using ValueType = std::conditional_t<kFp8, __half, T>;  // e4m3 widens to fp16 in one instruction
  static constexpr int kSlices = kHeadDim / 16;
  static constexpr int kGroups = Shape::kStepKeys / 16;
  static constexpr int kGroupBytes = 16 * kPanelRowBytes;
  // A short decode waits for K and V apart, so that its softmax is done by the time that V has come.
  static constexpr int kWaitsPerStep = Shape::kLong || kFp8 ? 1 : 2;

 public:
  // Whether the warps have the same rows and divide the keys. Otherwise warp w has the rows from 8w, and every key.
  static PYOPS_DEVICE bool divides_keys(const Tile& tile) {
    return Shape::kRings > 1 || (kGroups == Shape::kWarps && tile.num_rows <= 8);
  }

  static PYOPS_DEVICE void sync_ring() { Shape::kRings > 1 ? __syncwarp() : __syncthreads(); }

  // Attends to this warp's part of the keys begin..end. `meanwhile` runs while the first page ids are on their way.
  template <typename Meanwhile>
  PYOPS_DEVICE void attend(const AttentionParams& p, const Tile& tile, int begin, int end, int warp, uint32_t ring,
                           Meanwhile meanwhile) {
    constexpr int kKeyStride = Shape::kRings * Shape::kStepKeys;
    const int first_row = divides_keys(tile) ? 0 : warp * 8;
    int key = begin + warp % Shape::kRings * Shape::kStepKeys;
    const auto exists = [&](int steps_ahead) { return key + steps_ahead * kKeyStride < end; };
    const auto look_up = [&](Loader& loader, int steps_ahead) {
      if (exists(steps_ahead)) loader.look_up(p, tile, key + steps_ahead * kKeyStride);
    };
    const auto load = [&](const Loader& loader, int steps_ahead, int stage) {
      const uint32_t destination = ring + stage * Shape::kStepBytes;
      if (exists(steps_ahead)) kFp8 ? loader.load_fp8(p, tile, destination) : loader.load_keys(p, tile, destination);
      if (kWaitsPerStep == 2) commit_copies();
      if (exists(steps_ahead) && !kFp8) loader.load_values(p, tile, destination);
      commit_copies();
    };

    // Small loads go ahead of the keys, behind which they would have to queue. That holds in the loop too.
    Loader loaders[kStages + 1];
#pragma unroll
    for (int step = 0; step < kStages + Shape::kLong; ++step) look_up(loaders[step], step);
    load_q(p, tile, first_row);
    scale_ = score_scale(p, tile.kv_head);
    meanwhile();
    __syncwarp();
#pragma unroll
    for (int step = 0; step < kStages; ++step) load(loaders[step], step, step);
    Loader& next = loaders[kStages];
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) positions_[odd] = tile.position(p, first_row + lane() % 4 * 2 + odd) - lane() / 4;

#pragma unroll 1
    for (int stage = 0; key < end; key += kKeyStride, stage = stage == kStages - 1 ? 0 : stage + 1) {
      if (!Shape::kLong) look_up(next, kStages);
      wait_for_copies<kWaitsPerStep * kStages - 1>();
      sync_ring();

      const uint32_t fragment = chunk_address(ring + stage * Shape::kStepBytes, lane() % 16, lane() / 16);
      if (Shape::kRings == 1 && divides_keys(tile)) {
        take<1>(p, tile, key + warp * 16, fragment + warp * kGroupBytes);
      } else if (kWaitsPerStep == 2 || first_row < tile.num_rows) {  // take() may have a barrier
        take<kGroups>(p, tile, key, fragment);
      }

      if (exists(kStages)) sync_ring();  // everyone has read the stage
      const Loader current = next;
      if (Shape::kLong) look_up(next, kStages + 1);
      load(current, kStages, stage);
    }
  }

  PYOPS_DEVICE void store(PartialRow<kHeadDim>* partials) const {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      PartialRow<kHeadDim>& row = partials[lane() % 4 * 2 + odd];
#pragma unroll
      for (int i = 0; i < kSlices * 2; ++i) {
        const int column = kFp8 ? lane() / 4 * 2 + i % 2 : lane() / 4 + i % 2 * 8;  // see multiply_values
        row.out[i / 2 * 16 + column] = out_[i / 2][i % 2 * 2 + odd];
      }
      const float sum = lanes_sum<8, 4>(sums_[odd]);
      if (lane() < 4) row.peak = peaks_[odd], row.sum = sum;
    }
  }

 private:
  static PYOPS_DEVICE int lane() { return threadIdx.x % 32; }

  // Adds kCount groups of 16 keys to the sums.
  template <int kCount>
  PYOPS_DEVICE void take(const AttentionParams& p, const Tile& tile, int first_key, uint32_t fragment) {
    float scores[kCount][4] = {};
#pragma unroll
    for (int group = 0; group < kCount; ++group) {
      multiply_keys(fragment + group * kGroupBytes, scores[group]);
#pragma unroll
      for (float& score : scores[group]) score *= scale_;
    }
    const auto mask = [&](int group) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const unsigned distance = positions_[i % 2] - (first_key + group * 16 + i / 2 * 8);
        if (distance >= static_cast<unsigned>(p.window)) scores[group][i] = -INFINITY;
      }
    };
    for_masked_groups<kCount>(max(tile.unmasked_begin(p), 0) - first_key, tile.unmasked_end(p) - first_key, mask, mask);
    raise_peaks(scores);

    uint32_t terms[kCount][2];
#pragma unroll
    for (int group = 0; group < kCount; ++group) exponentiate(scores[group], terms[group]);
    if constexpr (kWaitsPerStep == 2) {
      wait_for_copies<2 * kStages - 2>();
      sync_ring();
    }
#pragma unroll
    for (int group = 0; group < kCount; ++group) multiply_values(fragment + group * kGroupBytes, terms[group]);
  }

  // ldmatrix gives a lane four neighbouring FP8 columns where the mma expects two and two. A dot product does not
  // care, as long as Q's columns are dealt the same way.
  PYOPS_DEVICE void load_q(const AttentionParams& p, const Tile& tile, int first_row) {
    const auto* pairs = reinterpret_cast<const uint32_t*>(tile.address(p.q, tile.query(p, first_row + lane() / 4)));
#pragma unroll
    for (int i = 0; i < kSlices * 2; ++i) {
      q_[i / 2][i % 2] = pairs[i / 2 * 8 + (kFp8 ? lane() % 4 * 2 + i % 2 : lane() % 4 + i % 2 * 4)];
    }
  }

  PYOPS_DEVICE void multiply_keys(uint32_t fragment, float (&scores)[4]) const {
#pragma unroll
    for (int slice = 0; slice < kSlices; slice += kFp8 ? 2 : 1) {
      uint32_t m[4];
      load_matrices(m, skip_chunks(fragment, slice % 4 * (kFp8 ? 1 : 2)) + slice / 4 * Loader::kPanelBytes);
      if constexpr (kFp8) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint32_t upper = m[i * 2], lower = m[i * 2 + 1];
          const uint32_t k[4] = {widen_fp8<T>(upper), widen_fp8<T>(lower), widen_fp8<T>(upper >> 16),
                                 widen_fp8<T>(lower >> 16)};
          mma<T>(scores, k, q_[slice + i][0], q_[slice + i][1]);
        }
      } else {
        mma<T>(scores, m, q_[slice][0], q_[slice][1]);
      }
    }
  }

  template <int kCount>
  PYOPS_DEVICE void raise_peaks(const float (&scores)[kCount][4]) {
    float tops[2] = {scores[0][0], scores[0][1]};
#pragma unroll
    for (int i = 2; i < kCount * 4; ++i) tops[i % 2] = fmaxf(tops[i % 2], scores[i / 4][i % 4]);
    if (!__any_sync(kAllLanes, tops[0] > peaks_[0] + kPeakSlack || tops[1] > peaks_[1] + kPeakSlack)) return;
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const float factor = raise_peak(peaks_[odd], lanes_max<8, 4>(tops[odd]));
      sums_[odd] *= factor;
#pragma unroll
      for (auto& slice : out_) slice[odd] *= factor, slice[odd + 2] *= factor;
    }
  }

  PYOPS_DEVICE void exponentiate(const float (&scores)[4], uint32_t (&terms)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float even = fast_exp2(scores[half * 2] - peaks_[0]), odd = fast_exp2(scores[half * 2 + 1] - peaks_[1]);
      sums_[0] += even, sums_[1] += odd;
      terms[half] = transpose_matrix(pack<ValueType>(even, odd));
    }
  }

  PYOPS_DEVICE void multiply_values(uint32_t fragment, const uint32_t (&terms)[2]) {
#pragma unroll
    for (int slice = 0; slice < kSlices; slice += kFp8 ? 2 : 1) {
      uint32_t m[4];
      const uint32_t panel = fragment + slice / 4 * Loader::kPanelBytes;
      if constexpr (kFp8) {
        // Transposed as 16-bit pairs, a register holds two columns of two keys. Regrouped by column, the even one
        // serves as the operand's row lane / 4, and the odd one as the row eight below.
        load_matrices_transposed(m, skip_chunks(panel, 4 + slice % 4));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint32_t early = __byte_perm(m[i * 2], 0, 0x3120), late = __byte_perm(m[i * 2 + 1], 0, 0x3120);
          const uint32_t v[4] = {widen_fp8<__half>(early), widen_fp8<__half>(early >> 16), widen_fp8<__half>(late),
                                 widen_fp8<__half>(late >> 16)};
          mma<__half>(out_[slice + i], v, terms[0], terms[1]);
        }
      } else {
        load_matrices_transposed(m, skip_chunks(panel, slice % 4 * 2) + Loader::kTileBytes);
        mma<T>(out_[slice], {m[0], m[2], m[1], m[3]}, terms[0], terms[1]);
      }
    }
  }

  uint32_t q_[kSlices][2];
  float scale_;
  int positions_[2];  // of this lane's rows, less its first key's place in a group
  float out_[kSlices][4] = {};
  float peaks_[2] = {kNoPeak, kNoPeak};
  float sums_[2] = {};  // of this lane's keys
};

}  // namespace pyops
